import pglife


def work():
    pass


pglife.spawn(work, 1)
