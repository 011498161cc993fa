"""Seeded trials of a kernel against the reference. The probe at start and the test suite both use them."""
