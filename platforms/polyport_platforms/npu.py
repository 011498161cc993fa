from polyport_platforms.accelerator import Accelerator


class NpuPlatform(Accelerator):
    name = "npu"
    api_version = 1

    @classmethod
    def missing_software(cls) -> str | None:
        return "not written yet"
