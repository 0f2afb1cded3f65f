"""Full disks, interrupts, folders that cannot be written, and processes that share a cache."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import passlab
from tests.processes import bound_by_permissions, linux_only, output_of, start
from tests.support import parse

pytestmark = linux_only


def save(path, number, **options):
    """A model of 16 MB, all of whose weights are `number`."""
    weights = {name: np.full(1 << 20, number, np.float32) for name in "abcd"}
    passlab.save(parse("() => (float[?] y) { y = Sum(a, b, c, d) }", **weights), path, **options)


def numbers_in(model):
    arrays = [v.const_value.numpy() for v in passlab.load(model).ir.graph.initializers.values()]
    return {float(end) for array in arrays for end in (array.min(), array.max())}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("external", [False, True])
def test_a_disk_that_fills_up_leaves_the_old_model(external, tmp_path):
    save(tmp_path / "old.onnx", 1, external_data=external)
    save(tmp_path / "new.onnx", 2)
    before = names_in(tmp_path)
    script = f"""
        import passlab, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
        try:
            passlab.save("new.onnx", "old.onnx", external_data={external})
        except passlab.PasslabError as error:
            print(error)
    """
    assert "Cannot write old.onnx" in output_of(start(script, tmp_path))
    assert names_in(tmp_path) == before and numbers_in(tmp_path / "old.onnx") == {1}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_in_the_middle_of_a_save_leaves_the_old_model(how, tmp_path):
    save(tmp_path / "old.onnx", 1, external_data=True)
    save(tmp_path / "new.onnx", 2)
    before = names_in(tmp_path)
    script = f"""
        import os, signal, passlab
        from passlab.graph import saving
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def contents(chunk, real=saving._contents, sent=[]):
            if len(chunk) > 1 << 20 and not sent:
                sent.append(os.kill(os.getpid(), {int(how)}))
            return real(chunk)
        saving._contents = contents
        passlab.save("new.onnx", "old.onnx", external_data=True)
    """
    process = start(script, tmp_path)
    process.communicate()
    assert process.returncode == -how and numbers_in(tmp_path / "old.onnx") == {1}
    assert how == signal.SIGKILL or names_in(tmp_path) == before


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_is_being_saved_over_is_read_whole_or_refused(external, tmp_path):
    save(path := tmp_path / "m.onnx", 0, external_data=external)
    seen = [numbers_in(path)]
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(save, path, n, external_data=external) for n in range(1, 9)]
        while not saves[-1].done():
            try:
                seen.append(numbers_in(path))
            except passlab.PasslabError as error:
                assert any(word in str(error) for word in ("changed", "missing", "No such file"))
    assert all(len(numbers) == 1 for numbers in seen) and numbers_in(path) == {8}


def test_everything_works_in_a_read_only_folder_and_writing_is_refused(tmp_path):
    passlab.datasets.load("tiny_cnn").save(tmp_path / "m.onnx", external_data=True)
    script = """
        import passlab
        run = passlab.optimize("m.onnx", verify=True)
        print(passlab.compare({"a": "m.onnx", "b": run}, seconds=0).frame.agrees.all())
        print(len(passlab.view(run).to_html()) > 0, passlab.datasets.catalog().ready.any())
        for attempt in (
            lambda: run.save("m.onnx"),
            lambda: run.save_rewrites("saved.json"),
            lambda: passlab.view(run).save("run.html"),
            lambda: passlab.report("m.onnx", "report"),
            lambda: passlab.sweep("m.onnx", path="sweep.jsonl"),
            lambda: passlab.compile(run, dry_run=True).dump("stages"),
            lambda: passlab.pipelines.default().run("m.onnx", dump_onnx=True),
            lambda: passlab.datasets.load("bert_ts"),
        ):
            try:
                attempt()
            except passlab.PasslabError as error:
                print(error)
    """
    prefix, before = bound_by_permissions(), names_in(tmp_path)
    os.chmod(tmp_path, 0o555)
    try:
        process = start(script, tmp_path, prefix=prefix, PASSLAB_CACHE=tmp_path / "cache")
        agrees, drawn, *refusals = output_of(process).splitlines()
    finally:
        os.chmod(tmp_path, 0o755)
    assert (agrees, drawn) == ("True", "True True") and names_in(tmp_path) == before
    assert len(refusals) == 8
    assert all(line.startswith(("Cannot write", "Cannot create")) for line in refusals), refusals


# Stands in for PyTorch: it logs each export, and writes the file slowly.
FETCH = """
    import sys, time, types, passlab
    def export(module, exporter, path):
        with open("exports.log", "a") as log, open(path, "wb", buffering=0) as file:
            log.write("exported\\n")
            contents = passlab.datasets.path("tiny_cnn").read_bytes()
            file.write(contents[:1000])
            time.sleep(0.5)
            file.write(contents[1000:])
    recipes = types.SimpleNamespace(pretrained=lambda *_: None, export=export)
    sys.modules["passlab.datasets.export"] = recipes
    print(passlab.graph_hash(passlab.datasets.load("bert_ts")))
"""


def test_processes_share_an_export_and_a_damaged_one_is_built_again(tmp_path):
    def fetched(count):
        processes = [start(FETCH, tmp_path, PASSLAB_CACHE=tmp_path) for _ in range(count)]
        return {output_of(process).strip() for process in processes}

    right, log = {passlab.graph_hash(passlab.datasets.load("tiny_cnn"))}, tmp_path / "exports.log"
    assert fetched(2) == right and log.read_text().count("exported") == 1
    with (tmp_path / "models" / "bert_ts.onnx").open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"damage")
    assert fetched(1) == right and log.read_text().count("exported") == 2


def test_processes_share_the_tuning_results(tmp_path):
    script = """
        import sys
        from passlab.devices.cuda import tuning
        seen = set()
        for _ in range(500):
            tuning._write("step", sys.argv[1] * 5000)
            seen.add(tuning._read("step"))
        print(seen <= {"a" * 5000, "b" * 5000})
    """
    processes = [start(script, tmp_path, letter, PASSLAB_CACHE=tmp_path) for letter in "ab"]
    assert [output_of(process) for process in processes] == ["True\n"] * 2
    assert names_in(tmp_path / "tuning") == {"step"}
