"""The options, each declared once: a field with its type, bounds, default, help and conditions.

shared_options    what real and simulated runs both take
options           what only real runs take, and `Options`, which the runtime reads
sim_options       what only `simulate` and scenario files take; `node_lists` reads their nodes
plan_options      what only `plan` takes
policy_options    what the policies declare on their own classes

validation        checks a table against a model, and words the error
option_group      reads the declarations: flags, recorded settings, and notes on options that have no effect
reference         writes docs/options.md

To add an option, add a field to a group, with the marks of `core.declarations`.
"""
