"""What we assume of pyverbs' private layout, held against its public getters."""

from crail.net.rdma.connection import READ, SIGNALED
from crail.net.rdma.library import SendRequest
from tests.rdma.tools import memory


def test_a_request_is_filled_in_where_pyverbs_looks():
    request = SendRequest(4)
    request.fill((1 << 62, READ, SIGNALED, [(4096, 10, 7)] * 3, 8, 8192), following=0)
    work = request.wrapper
    assert (work.wr_id, work.opcode, work.send_flags, work.num_sge) == (1 << 62, READ, SIGNALED, 3)
    assert work.next_wr is None
    request.close()


def test_a_request_owns_its_list_of_buffers():
    """Release 65 frees whatever a request points to. A list that was shared would abort here."""
    before = memory("RssAnon")
    for _ in range(2000):
        request = SendRequest(256)
        request.fill((1, READ, 0, [(4096, 10, 7)], 8, 8192), following=0)
        request.close()
    assert memory("RssAnon") - before < 2 << 20
