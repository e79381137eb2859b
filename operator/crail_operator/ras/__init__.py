"""Accounting and placement, after Apache Storm's Resource Aware Scheduler."""
