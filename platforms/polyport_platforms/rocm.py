from polyport_platforms.accelerator import Accelerator


class RocmPlatform(Accelerator):
    name = "rocm"
    api_version = 1

    @classmethod
    def missing_software(cls) -> str | None:
        return "not written yet"
