from polyport_platforms.accelerator import Accelerator


class MusaPlatform(Accelerator):
    name = "musa"
    api_version = 1

    @classmethod
    def missing_software(cls) -> str | None:
        return "not written yet"
