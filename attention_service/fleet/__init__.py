"""The attention service's side of the expert nodes.

`membership` says which there are, and each `node` is watched by a thread of its own. `fleet`
divides the experts among the live ones by one of the `splits`, and publishes `routes`, by which
`dispatch` sends the work.
"""
