"""Groups the nodes of one graph into clusters that are safe to run as one unit.

cluster.py    the entry point, which runs the next two and drops small clusters
mark.py       which nodes may join at all
merge.py      TensorFlow's rules, put as labels and cuts on a plain DAG
contract.py   merges that DAG by label, with acyclic.py for the hard edges
check.py      tests the result against the rules, whatever made it
reasons.py    why each remaining edge was not contracted
"""
