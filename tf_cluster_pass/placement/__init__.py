"""Gives each node a device. planner.py is the entry point, and lists the steps.

Four words for "what is placed" occur here, each in its own layer:

    site    a node of any of the program's graphs (sites.py)
    group   sites that must share a device (groups.py)
    op      one instance of a site in a step: a body that is called twice has two (memory/)
    piece   a group as the search sees it, whose ops it calls tasks (search/)
"""
