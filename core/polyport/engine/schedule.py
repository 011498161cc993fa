"""A sequence, and one step's work on several: what the scheduler decides, and the runner reads.

A sequence is a count of tokens known and tokens computed. Chunked prompts, cache hits, drafts and preemption
all just change the gap between the two.
"""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from polyport.engine.states import Trail
from polyport.lora.store import Adapter


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, and the answer as far as the host has seen it."""
    limit: int
    """The most tokens that it may reach."""
    reusable: int = 0
    """How many leading tokens may come from the prefix cache."""
    salt: bytes = b""
    """Whatever besides its tokens shapes its cache."""
    digests: tuple[tuple[int, bytes], ...] = ()
    """The same for what shapes it only from some position on, as an image does. An adapter's is -1."""
    adapter: Adapter | None = None

    in_flight: int = 0
    """Tokens that the device is sampling, or has sampled and not yet handed over."""
    computed: int = 0
    """Tokens whose keys and values are in the cache, once the steps launched so far have run."""
    decoding: bool = False
    cached_tokens: int | None = None
    """The prefix hit when it was first admitted."""
    seat: int = -1
    """Its row in the tables on the device, while it runs."""
    adapter_slot: int = -1
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    epoch: int = 0
    """The prefix cache's, for which those keys were made."""
    published: int = 0
    drafts: list[int] = field(default_factory=list)
    """Guesses for what follows `tokens`. Scheduling keeps those that its step verifies."""
    trail: Trail = None  # type: ignore[assignment]  # only with a recurrent state, and only while it runs


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """Prompt tokens `start` up to `stop`. After a preemption, the answer so far counts as prompt too."""

    sequence: S
    start: int
    stop: int
    samples: bool


@dataclass
class Schedule(Generic[S]):
    decodes: list[S] = field(default_factory=list)
    """Each computes its last token, which the device still has, and then its drafts."""
    drafts: int = 0
    chunks: list[Chunk[S]] = field(default_factory=list)
    admitted: list[S] = field(default_factory=list)
    grown: list[tuple[S, int]] = field(default_factory=list)
    """Each new page of a running sequence, by its index there."""
    failed: list[tuple[S, str]] = field(default_factory=list)
    """Those that can never run, each with the reason."""
    awaits_adapter: bool = False
    """That is why no more were admitted."""
    moves: list[tuple[int, dict[int, int]]] = field(default_factory=list)
    """The source and the targets of each sequence's recurrent state."""
    shared: list[tuple[list[int], int]] = field(default_factory=list)
    """Groups of decodes, each with the tokens that they share. The runner fills it in."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    @property
    def sequences(self) -> list[S]:
        return self.decodes + [chunk.sequence for chunk in self.chunks]

    @property
    def decode_rows(self) -> int:
        return len(self.decodes) + self.drafts

    @property
    def is_adapted(self) -> bool:
        return any(each.adapter for each in self.sequences)

    def sampling(self) -> list[S]:
        """The sequence of each row that samples."""
        decodes = [each for each in self.decodes for _ in range(1 + len(each.drafts))] if self.drafts else self.decodes
        return decodes + [chunk.sequence for chunk in self.chunks if chunk.samples]
