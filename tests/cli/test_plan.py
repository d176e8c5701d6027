import json

from tests.cli.command import slotwise


def test_the_table_has_a_bar_for_each_device(tiny_model):
    done = slotwise("plan", tiny_model("qwen35"), "--gpus", "560MiB,0.1GB", "--slots", 8)
    lines = done.stdout.decode().splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["GPU0", "3"], ["GPU1", "0"], ["CPU", "0"]]
    assert "560 MiB" in lines[1] and "[+....." in lines[1]
    assert "slots        8, and 4 for checkpoints" in lines
    assert "this machine's dry run" in lines[-1]


def test_json_gives_bytes(tiny_model):
    plan = json.loads(slotwise("plan", tiny_model(), "--json", "--gpu-layers", 0).stdout)
    # Keys and values, in two layers, of 32 numbers of two bytes.
    assert (plan["cells"], plan["devices"][0]["pool_bytes"]) == (8192, 8192 * 2 * 2 * 32 * 2)


def test_bad_flags_are_refused(tiny_model):
    done = slotwise("plan", tiny_model(), "--gpus", "24")
    assert done.returncode == 2 and "such as 24GiB,11GiB" in done.stderr
    done = slotwise("plan", tiny_model(), "--gpus", "100MiB", "--gpu-layers", -1)
    assert done.returncode and "GPU0 needs" in done.stderr and "has 100 MiB free" in done.stderr
