"""A release begins the held aborts of a device, and shields the user from their garbage.

``pglife/_torch/aborts`` says why they are held. If no work is stuck, they begin at once. Otherwise
the rank takes these steps, on a thread of their own:

1. It lets a ``torch.save`` that is under way finish, for up to ``grace``.
2. It makes every use of a tensor wait, and samples each one.
3. It arranges for the threads that are blocked on the device to raise as they wake.
4. It waits until the group's other members have done the same.
5. It aborts, waits for the device, and lets the tensors that have not changed be used again.

``control`` starts a release, ``procedure`` takes these steps, and ``blocked`` handles the threads.
"""
