from polyport.conformance.suite import BackendSuite


class TestAbacus(BackendSuite):
    device = "abacus"
    backend = "abacus"
    expected = frozenset({"norm", "linear: bias", "attention: decode"})
