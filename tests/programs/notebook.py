"""Drives a real Jupyter kernel: a class from a cell, its redefinition, and an interrupt within an epoch."""

import time

from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(120)


def cell(source, interrupt_at=None):
    printed = []

    def note(message):
        content = message["content"]
        printed.append(content.get("text") or content.get("ename") or "")
        if interrupt_at and interrupt_at in printed[-1]:
            time.sleep(0.3)
            manager.interrupt_kernel()

    client.execute_interactive(source, output_hook=note, timeout=120)
    return "".join(printed).strip()


CLASS = """
class Numbers:
    def __len__(self): return 4
    def __getitem__(self, i): return {}
"""
LOAD = """
loader = surefeed.DataLoader(Numbers(), 4, num_workers=2)
print(*next(iter(loader)).tolist(), loader.stats().start_method)
"""
try:
    assert cell("import time, psutil, surefeed; SCALE = 2" + CLASS.format("i * SCALE")) == ""
    assert (found := cell(LOAD)) == "0 2 4 6 fork", found
    cell("SCALE = 3" + CLASS.format("i + SCALE"))
    assert (found := cell(LOAD)) == "3 4 5 6 fork", found
    cell(CLASS.format("time.sleep(600 * i) or i"))
    loop = "for _ in surefeed.DataLoader(Numbers(), num_workers=2): print('running', flush=True)"
    assert (found := cell(loop, "running")).endswith("KeyboardInterrupt"), found
    assert (found := cell("print(len(psutil.Process().children(recursive=True)))")) == "0", found
    cell(CLASS.format("-i"))
    assert (found := cell(LOAD)) == "0 -1 -2 -3 fork", found
finally:
    client.stop_channels()
    manager.shutdown_kernel()
print("ok")
