"""The parts of .ci/portability."""
