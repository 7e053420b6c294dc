KEY = "sk-ant-api03-" + "Zq7Lm2Xw9Rt4" * 4


def nodes_of(led, task):
    """A task's nodes without its root, in the order they joined the tree."""
    labels = sorted(node.node_id for node in led.search(task=task, limit=0) if node.node_id)
    return list(map(led.find_trace(task).get_node, labels))
