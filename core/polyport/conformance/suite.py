"""The kit as pytest cases. Subclass `BackendSuite` in a test file, under a name that starts with `Test`."""

from typing import Any, ClassVar

from polyport.conformance.cases import Case
from polyport.conformance.isolation import Job, judge
from polyport.conformance.kit import cases_of, describe, supported
from polyport.platform import Platform
from polyport.registry.discovery import find_backends, open_platform


class BackendSuite:
    device: ClassVar[str | Platform]
    backend: ClassVar[str]
    expected: ClassVar[frozenset[str]]
    """Features that it must accept, named as in the kit's report. A declined case proves nothing."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "case" in metafunc.fixturenames:
            platform, cases = self._cases()
            metafunc.parametrize(("platform", "case"), [(platform, each) for each in cases], ids=map(describe, cases))

    def test_agrees_with_the_reference(self, platform: Platform, case: Case) -> None:
        failure = judge(Job(*case), platform).failure
        assert failure is None, f"{failure}: {case.candidate.run}"

    def test_accepts_what_is_expected(self) -> None:
        declined = self.expected - supported(self._cases()[1])
        assert not declined, f"{self.backend} declines {sorted(declined)}"

    def _cases(self) -> tuple[Platform, list[Case]]:
        platform = open_platform(self.device)
        return platform, cases_of(self.backend, platform, find_backends(platform))
