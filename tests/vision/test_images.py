"""Images as people have them, and prompts that hold them. None of this needs weights."""

import io
import json
import pickle
import random
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from polyport import LLM, SamplingParams
from polyport.checkpoint.architecture import read_config
from polyport.checkpoint.files import ModelFiles
from polyport.checkpoint.tokenizer import read_tokenizer
from polyport.errors import CheckpointError, RequestError
from polyport.prompts import PromptReader
from polyport.vision import strips
from polyport.vision.decoding import MAX_BYTES, decode, open_image
from support import tiny_models
from support.tiny_vision import IMAGE_ID, data_url, encoded, noise, vision_checkpoint, with_images

PHOTO = noise(3, 2).resize((48, 32), Image.Resampling.BICUBIC)
PIXELS = np.asarray(PHOTO)


def reader_of(folder, max_len=512):
    files = ModelFiles(str(folder))
    kind, config = read_config(files)
    model, tokenizer = kind(config, torch.float32), read_tokenizer(files, config)
    return PromptReader(tokenizer, model.vocabulary, max_len, model.image_reader(files, tokenizer))


@pytest.fixture(scope="module")
def reader(checkpoints):
    return reader_of(vision_checkpoint(checkpoints).folder)


@pytest.fixture
def edited(checkpoints, tmp_path):
    def edit(family="idefics3", **changes):
        folder = shutil.copytree(vision_checkpoint(checkpoints, family).folder, tmp_path / "model")
        file = folder / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return folder

    return edit


def pixels_of(source):
    return np.asarray(decode(open_image(source))).astype(int)


def png_header(width, height):
    """A PNG that claims this size, and has no pixels."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_every_way_of_passing_an_image(reader, tmp_path):
    (file := tmp_path / "사진 1.png").write_bytes(encoded(PHOTO))
    channels_first = PIXELS.transpose(2, 0, 1).copy()
    sources = [PIXELS, channels_first, torch.from_numpy(channels_first), file, str(file), encoded(PHOTO, "BMP")]
    sources += [data_url(PHOTO), data_url(PHOTO).rstrip("="), encoded(PHOTO, "WEBP", lossless=True), [PHOTO]]
    expected = reader.read(with_images("a <image>", PHOTO))
    by_ids = {"prompt_token_ids": reader.tokenizer.encode("a <image>"), "multi_modal_data": {"image": PHOTO}}
    for prompt in (by_ids, *(with_images("a <image>", source) for source in sources)):
        found = pickle.loads(pickle.dumps(reader.read(prompt)))
        assert (found.token_ids, found.pictures[0].digest) == (expected.token_ids, expected.pictures[0].digest)


def test_colours():
    grey, alpha = np.asarray(PHOTO.convert("L")), np.asarray(noise(48, 32))[..., :1]
    on_white = (PIXELS * (alpha / 255) + 255 - alpha).round()
    palette = PHOTO.quantize(16)
    colours, indices = np.reshape(palette.getpalette(), (-1, 3)), np.asarray(palette)
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    for file, expected, tolerance in (
        (encoded(Image.fromarray(np.dstack([PIXELS, alpha]))), on_white, 1),
        (encoded(Image.fromarray(np.dstack([grey, 0 * grey]))), 255, 0),
        (encoded(palette), colours[indices], 0),
        (encoded(palette, transparency=3), np.where(indices[..., None] == 3, 255, colours[indices]), 0),
        (encoded(PHOTO, exif=b"Exif\0\0damaged tags"), PIXELS, 0),
        (encoded(palette, "GIF"), colours[indices], 0),
        (encoded(PHOTO.convert("L")), grey[..., None], 0),
        (encoded(Image.fromarray(grey > 127)), 255 * (grey[..., None] > 127), 0),
        (encoded(deep), grey[..., None], 0),
        (encoded(Image.fromarray(grey.astype(np.uint16))), 0, 0),
        (Image.fromarray(grey.astype(np.int32) * 257), grey[..., None], 0),
        (Image.fromarray(grey.astype(np.int32)), grey[..., None], 0),
        (encoded(PHOTO.convert("CMYK"), "JPEG", quality=98), PIXELS, 6),
        (encoded(PHOTO, "JPEG", quality=98, subsampling=0, progressive=True), PIXELS, 6),
    ):
        assert pixels_of(file).shape == PIXELS.shape
        assert np.abs(pixels_of(file) - expected).max() <= tolerance


@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(PHOTO, "JPEG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert (expected.shape == PIXELS.shape) == (not 5 <= orientation <= 8)
    for source in (file, Image.open(io.BytesIO(file)), decode(open_image(file))):
        assert np.array_equal(pixels_of(source), expected)


def test_strips_equal_one_call(monkeypatch):
    monkeypatch.setattr(strips, "_STRIP_PIXELS", 64)
    monkeypatch.setattr(strips, "_THREADS", 5)
    chance = random.Random(0)
    for index in range(400):
        image = noise(2, 300, index) if index % 20 == 0 else noise(chance.randint(1, 60), chance.randint(1, 60), index)
        size = tuple(chance.choice([chance.randint(1, 60), 2 ** chance.randrange(7)]) for _ in range(2))
        resample = Image.Resampling(index % 6)
        found = strips.cut_frames([strips.resize(image, size, resample)], size)
        assert np.array_equal(found[0], np.asarray(image.resize(size, resample))), (image.size, size, resample)


def test_a_digest_covers_every_pixel_and_the_shape():
    image = Image.new("RGB", (1000, 900))
    others = [image, Image.new("RGB", (900, 1000)), image.copy(), image.copy()]
    others[2].putpixel((0, 0), (1, 0, 0))
    others[3].putpixel((999, 899), (0, 0, 1))
    assert len(set(map(strips.digest_pixels, others))) == 4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 37}, "resample": 3, "do_normalize": False}),
        ("idefics3", {"size": {"longest_edge": 16}}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3.5", {}),
        ("qwen3.5", {"min_pixels": 2000, "max_pixels": 3000, "do_rescale": False}),
    ],
)
def test_tokens_and_pixels_equal_those_of_transformers(checkpoints, edited, monkeypatch, family, changes):
    checkpoint, folder, chance = vision_checkpoint(checkpoints, family), edited(family, **changes), random.Random(0)
    monkeypatch.setattr(checkpoint, "images", type(checkpoint.images).from_pretrained(folder))
    reader = reader_of(folder)
    for size in (
        (1, 1),
        (48, 48),
        (200, 1),
        (2, 300),
        *((chance.randint(5, 130), chance.randint(5, 130)) for _ in range(20)),
    ):
        image = noise(*size)
        found, expected = reader.read(with_images("a\n<image>\nb", image)), checkpoint.inputs("a\n<image>\nb", [image])
        [picture], values = found.pictures, expected["pixel_values"].numpy()
        assert found.token_ids == expected["input_ids"][0].tolist()
        assert picture.places.tolist() == [at for at, token in enumerate(found.token_ids) if token == IMAGE_ID]
        ours = (picture.pixels * picture.levels[0] + picture.levels[1]).transpose(0, 3, 1, 2)
        if checkpoint.is_qwen:
            _, rows, columns = expected["image_grid_thw"][0].tolist()
            values = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[:, :, :, :, :, 0]
            values = values.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 1, 3, 4 * rows, 4 * columns)
        np.testing.assert_allclose(ours, values[0], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        (encoded(PHOTO)[:200], "damaged"),
        (encoded(PHOTO, "JPEG")[:-100], "damaged"),
        (Image.open(io.BytesIO(encoded(PHOTO)[:200])), "damaged"),
        (b"", "none of PNG"),
        (encoded(PHOTO, "TIFF"), "none of PNG"),
        (encoded(PHOTO, "EPS"), "none of PNG"),
        ("no such file.png", "cannot read the image 'no such file.png'"),
        (".", "cannot read"),
        ("a\0b", "cannot read"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,abc", "must begin like"),
        (PIXELS / 255, "must be uint8"),
        (torch.zeros(1, 16, 64), "must be uint8"),
        (np.zeros((0, 0, 3), np.uint8), "too thin"),
        (7, "not int"),
        ([[PHOTO]], "not list"),
        ([], "1 of the placeholder <image> and 0 images"),
        ([PHOTO, PHOTO], "1 of the placeholder <image> and 2 images"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_bad_images(reader, images, problem):
    with pytest.raises(RequestError, match=problem):
        reader.read(with_images("<image>", images))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_come_before_decoding(reader, monkeypatch, tmp_path):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with (large := tmp_path / "large.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for images, problem in (
        ([png_header(9000, 9000)], "9000 x 9000, and the limit"),
        ([png_header(9, 9), png_header(60000, 60000)], "image 2: the image is too large"),
        ([png_header(1, 201)], "aspect ratio"),
        ([png_header(8000, 8000)] * 5, "pixels in one prompt"),
        ([png_header(9, 9)] * 13, "its images need 520 tokens"),
        ([png_header(9, 9)] * 65, "65 images, and the limit is 64"),
        ([large], "64 MiB"),
        ([bytes(MAX_BYTES + 1)], "64 MiB"),
        (["data:image/png;base64," + "A" * (2 * MAX_BYTES)], "64 MiB"),
    ):
        with pytest.raises(RequestError, match=problem):
            reader.read(with_images("<image>" * len(images), images))


def test_a_grid_beyond_the_rope_table_is_refused(edited):
    reader = reader_of(edited("qwen3.5", max_pixels=2**30), max_len=2**20)
    with pytest.raises(RequestError, match="patches, and the limit is 65536"):
        reader.read(with_images("<image>", png_header(1100, 1100)))


def test_chat_parts(reader):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(PHOTO), "detail": "auto"}},
        {"type": "text", "text": "and"},
        {"type": "image_pil", "image_pil": noise(9, 9)},
    ]
    found = reader.read_chat([{"role": "system", "content": "Look."}, {"role": "user", "content": parts}])
    text = "<|start|>system:Look.<|end|><|start|>user:(<image>)and(<image>)<|end|><|start|>assistant:"
    expected = reader.read(with_images(text, [PHOTO, noise(9, 9)]))
    assert (found.text, found.token_ids) == (text, expected.token_ids)
    assert [each.digest for each in found.pictures] == [each.digest for each in expected.pictures]


def test_templates_of_strings(reader):
    def read(*parts):
        return reader.read_chat([{"role": "user", "content": list(parts)}], chat_template=tiny_models.TEMPLATE)

    assert read(*[{"type": "text", "text": "a"}] * 2).text == "<|start|>user:a\na<|end|><|start|>assistant:"
    with pytest.raises(RequestError, match="no place for images"):
        read({"type": "image_pil", "image_pil": PHOTO})


def test_messages_reach_no_file_or_host(reader, tmp_path):
    (file := tmp_path / "a.png").write_bytes(encoded(PHOTO))
    for address in (str(file), file.as_uri(), "https://example.invalid/a.png"):
        for part in (
            {"type": "image_url", "image_url": {"url": address}},
            {"type": "image_url", "image_url": address},
            {"type": "image_pil", "image_pil": address},
            {"type": "image", "image": address},
            {"type": "image", "url": address},
        ):
            with pytest.raises(RequestError, match=r"nothing is fetched|takes only text parts"):
                reader.read_chat([{"role": "user", "content": [part]}])


def test_videos_and_typed_placeholders(reader):
    with pytest.raises(RequestError, match="'video', which is not supported"):
        reader.read({"prompt": "a", "multi_modal_data": {"video": np.zeros((2, 8, 8, 3), np.uint8)}})
    for content, problem in (([{"type": "video_url", "video_url": {}}], "videos"), ("An <image>?", "and 0 images")):
        with pytest.raises(RequestError, match=problem):
            reader.read_chat([{"role": "user", "content": content}])


def test_the_processor_files_of_transformers_5(edited, reader):
    file = (folder := edited()) / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": json.loads(file.read_text())}))
    file.unlink()
    prompt = with_images("<image>", PHOTO)
    assert np.array_equal(reader_of(folder).read(prompt).pictures[0].pixels, reader.read(prompt).pictures[0].pixels)


def test_the_processors_chat_template_comes_first(edited):
    (folder := edited()).joinpath("chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "!{{ messages[0].content }}"}))
    assert reader_of(folder).read_chat([{"role": "user", "content": "a"}]).text == "!a"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {"do_resize": False}),
        ("idefics3", {"image_seq_len": 5}),
        ("idefics3", {"size": {"height": 4, "width": 4}}),
        ("idefics3", {"max_image_size": {"longest_edge": 32}}),
        ("qwen3.5", {"patch_size": 14}),
        ("qwen3.5", {"image_std": 0}),
    ],
)
def test_processor_settings_that_cannot_be_honoured(edited, family, changes):
    with pytest.raises(CheckpointError, match=r"image processor|do not fit"):
        reader_of(edited(family, **changes))


@pytest.mark.parametrize("family", ["idefics3", "qwen3.5"])
def test_without_processor_files_it_serves_text(checkpoints, edited, family):
    (folder := edited(family)).joinpath("preprocessor_config.json").unlink()
    with LLM(folder, device="cpu") as llm:
        [result] = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1, logprobs=2))
        with pytest.raises(RequestError, match=r"only text.*preprocessor_config\.json"):
            llm.generate(with_images("<image>", PHOTO))
    assert "Hello" in result.prompt
    tiny_models.assert_logprobs_match(vision_checkpoint(checkpoints, family).seeing(result.prompt, []), result, 3e-4)
