"""The client side of command leases, which runs inside other people's programs.

It needs only the standard library of Python 3.9, and its imports are relative, because
`pythonpath/sitecustomize.py` loads this folder under another name where agentsched is not installed.
"""
