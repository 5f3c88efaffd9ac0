import contextlib
import io
import json
import os
import pickle
import zipfile
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import driftbayes as db
from driftbayes.checkpoint import fields, read_manifest, write_manifest

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
STREAM = db.simulate.rotating(steps=2, rows_per_class=10, random_seed=0)


class Mine(db.KalmanParticleClassifier):
    pass


@pytest.fixture
def path(tmp_path):
    db.KalmanParticleClassifier(particles=5, random_state=0).fit(STREAM.X[0], STREAM.y[0]).save(
        tmp_path / "a"
    )
    return tmp_path / "a"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(
        arrays.arrays(
            st.sampled_from(["f8", "f4", "i8", "u8", "?", "U2"]), arrays.array_shapes(min_dims=0, min_side=0)
        )
    )
)
def test_arrays_come_back_with_their_values_types_and_layouts(tmp_path_factory, originals):
    path = tmp_path_factory.getbasetemp() / "arrays"
    originals = [*originals, *(array.T for array in originals)]
    write_manifest(path, {"kind": "any", "content": originals})
    for found, original in zip(read_manifest(path)["content"], originals, strict=True):
        np.testing.assert_array_equal(found, original, strict=True)
        assert (found.flags.f_contiguous, found.flags.writeable) == (original.flags.f_contiguous, True)


def test_damage_anywhere_is_refused_or_harmless(path):
    whole, expected = path.read_bytes(), db.load(path).predict_proba(STREAM.X[1])
    for position in range(0, len(whole), 37):
        path.write_bytes(whole[:position])
        with pytest.raises(db.CheckpointError, match="damaged"):
            db.load(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        with contextlib.suppress(db.CheckpointError):  # some bytes, such as a member's date, mean nothing
            np.testing.assert_array_equal(db.load(path).predict_proba(STREAM.X[1]), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(format=4), "format 4.*upgrade"),
        (lambda manifest, _: manifest.update(kind="load"), "not one of this library's classes"),
        (lambda manifest, _: manifest.pop("kind"), "damaged"),
        (lambda manifest, _: manifest["content"]["steps"][0].pop("state"), "cannot be restored"),
        (lambda _, members: members.pop("float64.npy"), "damaged"),
    ],
)
def test_a_wrong_manifest_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(db.CheckpointError, match=message):
        db.load(path)


def test_a_pickle_inside_is_not_run(path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    np.save(pickled := io.BytesIO(), np.array([Payload()]))
    rewrite(path, lambda _, members: members.update({"float64.npy": pickled.getvalue()}))
    with pytest.raises(db.CheckpointError):
        db.load(path)
    assert not (path.parent / "ran").exists()


def test_a_subclass_is_loaded_by_itself_and_never_mistaken_for_its_parent(path):
    with pytest.raises(db.CheckpointError, match="holds a KalmanParticleClassifier"):
        Mine.load(path)
    Mine(particles=5).fit(STREAM.X[0], STREAM.y[0]).save(path)
    assert type(Mine.load(path)) is Mine
    with pytest.raises(db.CheckpointError, match=r"subclass Mine.*its own load"):
        db.load(path)


def test_a_write_that_the_disk_refuses_leaves_the_old_checkpoint(path):
    resource = pytest.importorskip("resource")
    classifier, before, limits = db.load(path), path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(db.CheckpointError, match=r"Cannot save .*unharmed"):
            classifier.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_saving_keeps_links_and_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    db.load(link).partial_fit(STREAM.X[1]).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, db.load(path).step_) == (True, 0o600, 1)


def test_missing_files_and_folders(path):
    with pytest.raises(db.CheckpointError, match=r"Cannot open .*No such file"):
        db.load(path.parent / "absent")
    with pytest.raises(db.CheckpointError, match=r"Cannot save .*No such file"):
        db.load(path).save(path.parent / "absent" / "a")


def test_a_pickle_keeps_a_subclass_its_own_attributes_and_a_generator():
    mine = Mine(particles=5, random_state=np.random.default_rng(0))
    mine.note_ = "line 4"
    assert pickle.loads(pickle.dumps(mine)).note_ == "line 4"
    twin = pickle.loads(pickle.dumps(mine.fit(STREAM.X[0], STREAM.y[0])))
    assert (type(twin), twin.note_) == (Mine, "line 4")
    assert twin.random_state.random() == mine.random_state.random()
    np.testing.assert_array_equal(twin.update(STREAM.X[1]), mine.update(STREAM.X[1]))


def test_an_attribute_that_its_schema_lacks_is_noticed():
    with pytest.raises(NotImplementedError, match="added"):
        fields.Struct(namedtuple("Grown", "old added"), old=fields.INT)


def test_arrays_that_disagree_in_length_are_refused(path):
    rewrite(path, lambda manifest, _: manifest["content"]["steps"][0]["labels"].update(shape=[3]))
    with pytest.raises(db.CheckpointError, match="labels: row has length 3"):
        db.load(path)


def test_arrays_cannot_claim_more_than_the_file_holds(path):
    def repeat(manifest, _):
        manifest["content"]["padding"] = [manifest["content"]["steps"][0]["X"]] * 1000

    rewrite(path, repeat)
    with pytest.raises(db.CheckpointError, match="larger than its data"):
        db.load(path)


def test_threads_may_save_to_one_path(path):
    classifiers = [db.load(path), db.load(path).partial_fit(np.tile(STREAM.X[1], (50, 1)))]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            list(pool.map(lambda classifier: classifier.save(path), classifiers))
            assert db.load(path).step_ in (0, 1)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def test_a_manifest_that_is_spoilt_anywhere_raises_only_our_error(path):
    rng, whole, refused = np.random.default_rng(0), path.read_bytes(), 0
    junk = [None, -1, 10**30, 1.5, float("nan"), "x", [], [[]], [2**40], {}, {"$array": "float64"}, True]

    def spoil(manifest, _):
        candidates = list(places(manifest))
        holder, key = candidates[rng.integers(len(candidates))]
        holder[key] = junk[rng.integers(len(junk))]
        if rng.random() < 0.2:
            del holder[key]

    for _ in range(400):
        path.write_bytes(whole)
        rewrite(path, spoil)
        try:
            db.load(path)
        except db.CheckpointError:
            refused += 1
    assert refused > 200
