"""All store traffic: bounded calls, waits that can be woken, and values of any size."""
