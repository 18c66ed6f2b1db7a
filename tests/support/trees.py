"""Random draft trees."""


def random_tree(generator, right, num_nodes, vocab_size):
    """Token ids and parents. One path has a random start of `right`, which may be empty.

    Other nodes may be right by chance, and siblings may be equal.
    """
    depth = generator.randint(0, min(len(right), num_nodes))
    on_path = sorted(generator.sample(range(num_nodes), depth))
    token_ids, parents, tip = [], [], -1
    for node in range(num_nodes):
        if node in on_path:
            token_ids.append(right[on_path.index(node)])
            parents.append(tip)
            tip = node
        else:
            token_ids.append(generator.randrange(vocab_size))
            parents.append(generator.randrange(-1, node))
    return token_ids, parents
