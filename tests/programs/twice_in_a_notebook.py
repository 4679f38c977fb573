from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
try:
    client.start_channels()
    client.wait_for_ready(60)
    for cell in (
        "import pglife\nSCALE = 3",
        "def work(base):\n    with pglife.stage('a') as s:\n        return base + SCALE * s.rank",
        "print('first', pglife.spawn(work, 2, args=(1,)))",
        "SCALE = 5\nprint('second', pglife.spawn(work, 2, args=(2,)))",
    ):
        assert client.execute_interactive(cell, timeout=100)["content"]["status"] == "ok"
finally:
    client.stop_channels()
    manager.shutdown_kernel()
