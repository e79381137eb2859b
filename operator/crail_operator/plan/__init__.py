"""The planner: a pure function from the observed state to a list of actions.

It remembers nothing between rounds, so a restarted operator reaches the same plan. Start reading at
`round`, which lists the passes in order. What differs between kinds of member is in `roles`.
"""
