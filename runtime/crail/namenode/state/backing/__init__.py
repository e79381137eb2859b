"""The work that a leader hands to backing servers. None of it is journalled.

After a restart, servers attach again, readers ask again, and a listing begins anew.
"""
