"""Compile a lane's work with torch's compiler, for `compile=True`.

Dynamo captures the user's function as graphs, and its guards decide when those are stale
(`capture.py`). Each graph becomes one autograd node (`graphs.py`, or `loss.py` for the whole of a
loss), whose code Inductor generates (`inductor.py`).

Importing these modules imports the compiler, which takes seconds. Do that only when it is needed.
"""
