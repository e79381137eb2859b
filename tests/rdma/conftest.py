from tests.rdma.rig import ADDRESS

# Without a device of their own, those tests run in the guest.
collect_ignore = ["test_guest.py"] if ADDRESS else ["verbs"]
