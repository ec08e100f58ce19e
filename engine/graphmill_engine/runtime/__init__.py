"""From a request to its answer. In the order of the work:

request      what can be asked, and what comes back
program      the public face of a graph on one device
shortcuts    a request like an earlier one goes straight to its native call
evaluator    any other finds or compiles its plan, and runs it
query        what a request asks for, as core nodes
sources      which of its keys gives each input
feeding      the forms of an input, and binding it; `state` does the same for state
computation  the core graph that a plan is made for
misfits      what to make of a failed check on sizes
"""
