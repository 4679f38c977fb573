def pick(rank):
    if rank:
        return 1
    return 0
