from crail.endpoints.rdma.checksums import Checksummer
from crail.wire.blocks import checksum
from tests.data import KIB, noise
from tests.stepping import Stepper


def test_a_handler_may_check_blocks_and_then_raise_in_the_middle_of_a_check():
    blocks = [noise(64 * KIB, seed) for seed in range(4)]
    checksummer, expected = Checksummer(), [checksum(memoryview(block)) for block in blocks]

    def check():
        parts = [[memoryview(block)[:100], memoryview(block)[100:]] for block in blocks]
        assert checksummer.checksums(parts) == expected

    def check_and_raise():
        check()
        raise KeyboardInterrupt

    stepper = Stepper(check_and_raise)
    while stepper.goes_on:
        stepper.run(check)
        check()
