import json
import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.errors import InputError
from data.tables.annotations import coco_id, read_annotations
from data.tables.photos import read_photo_set


def make(root, files):
    """Write text or JSON by path. Photos may stay empty: reading a set does not open them."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return root


def read(path, **options):
    notices = []
    return read_photo_set(path, 0, notices.append, **options), " ".join(notices)


def coco(numbers):
    return {
        "images": [{"id": number, "file_name": f"{number:012}.jpg"} for number in numbers],
        "annotations": [{"image_id": number, "caption": f"{word} {number}\n"} for word in "AB" for number in numbers],
    }


def karpathy(splits):
    sentences = [{"raw": "A dog.", "tokens": ["a", "dog"]}]
    images = [
        {"filepath": "val2014", "filename": f"p{number}.jpg", "cocoid": number, "split": split, "sentences": sentences}
        for number, split in enumerate(splits)
    ]
    return {"images": images, "dataset": "coco"}


def test_coco_id():
    names = ["000000037666.jpg", "COCO_val2014_000000037666.jpg", "37666.jpg", "202401011230.jpg", "x000000037666.jpg"]
    assert [coco_id(name) for name in names] == [37666, 37666, None, None, None]


def test_karpathy_comes_before_cocos_own_files(tmp_path):
    make(tmp_path, {f"val2014/p{number}.jpg": "" for number in range(4)})
    make(tmp_path, {"dataset_coco.json": karpathy(["train", "restval", "val", "test"]), "captions_val2014.json": "{}"})
    photos, notices = read(tmp_path)
    assert [(p.coco_id, p.split) for p in photos] == [(0, "train"), (1, "train"), (2, "val"), (3, "test")]
    assert (photos[0].id, photos[0].path, photos[0].captions) == ("p0.jpg", tmp_path / "val2014/p0.jpg", ("A dog.",))
    assert not notices


def test_cocos_train_and_val_files(tmp_path):
    make(tmp_path, {f"{'train' if number < 6 else 'val'}2014/{number:012}.jpg": "" for number in range(10)})
    files = {"captions_train2014": coco(range(6)), "captions_val2014": coco(range(6, 10)), "instances_val2014": {}}
    make(tmp_path, {f"annotations/{name}.json": data for name, data in {**files, "captions_train2017": {}}.items()})
    photos, notices = read(tmp_path)
    assert [photo.split for photo in photos[:6]] == ["train"] * 6
    assert Counter(photo.split for photo in photos[6:]) == {"val": 2, "test": 2} and "halved" in notices
    assert photos[7].captions == ("A 7", "B 7") and photos[7].coco_id == 7
    alone, _ = read(tmp_path / "annotations/captions_train2014.json")
    assert len(alone) == 6 and {photo.split for photo in alone} == {"train", "val", "test"}


def test_flickr_as_it_unpacks(tmp_path):
    tokens = "".join(f'{name}.jpg#0\t" Stop " , says {name}\r\n{name}.jpg#1\t"A ""b"""\r\n' for name in "abcde")
    make(tmp_path, {f"Flicker8k_Dataset/{name}.jpg": "" for name in "abcd"})
    lists = {
        f"Flickr_8k.{part}Images.txt": f"{name}.jpg\n\n" for part, name in [("train", "a"), ("dev", "b"), ("test", "c")]
    }
    make(tmp_path / "Flickr8k_text", {"Flickr8k.token.txt": tokens, "Flickr8k.lemma.token.txt": "x", **lists})
    photos, notices = read(tmp_path)
    assert [(photo.id, photo.split) for photo in photos] == [("a.jpg", "train"), ("b.jpg", "val"), ("c.jpg", "test")]
    assert photos[0].captions == ('" Stop " , says a', 'A "b"')
    assert "left out (e.jpg)" in notices and "lists and are left out (d.jpg)" in notices
    assert read(tmp_path / "Flickr8k_text/Flickr8k.token.txt")[0] == photos


def test_a_table_finds_photos_however_they_are_named(tmp_path):
    accented = unicodedata.normalize("NFD", "café 1.jpg")
    names = ["A.JPG", accented, "007.png", "cats/1.jpg", "dogs/1.jpg", "._A.JPG", "w.jpg"]
    make(tmp_path, {f"images/{name}": "" for name in names})
    rows = ["a.jpg", "café 1.jpg", "007", "cats/1.jpg", "dogs/1.jpg", "C:\\pictures\\w.jpg", "a.jpg"]
    make(tmp_path, {"my.csv": "id;Image;Caption\n" + "".join(f";{name};row {n}\n" for n, name in enumerate(rows))})
    photos, _ = read(tmp_path)
    assert {photo.id: photo.captions for photo in photos} == {
        "A.JPG": ("row 0", "row 6"),
        accented: ("row 1",),
        "007.png": ("row 2",),
        "cats/1.jpg": ("row 3",),
        "dogs/1.jpg": ("row 4",),
        "w.jpg": ("row 5",),
    }
    assert all(photo.path.is_file() and str(photo.path).endswith(photo.id) for photo in photos)


def test_a_table_with_row_numbers_a_split_and_photos_elsewhere(tmp_path):
    text = "id,image,caption,split\n1,a.jpg,x,train\n2,a.jpg,y,\n3,b.jpg,x,val\n4,c.jpg,x,test\n"
    make(tmp_path, {"text/captions.txt": text, **{f"far/{name}.jpg": "" for name in "abc"}})
    photos, notices = read(tmp_path / "text", images=tmp_path / "far")
    assert [(p.captions, p.split) for p in photos] == [(("x", "y"), "train"), (("x",), "val"), (("x",), "test")]
    assert not notices


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"captions.csv": "image,caption\nb.jpg,x\n"}, "no caption matches a photo.*'b.jpg'.*images/a.jpg"),
        ({"captions.csv": "image,caption\na.jpg,x\n", "more/a.jpg": ""}, "a.jpg could be"),
        ({"captions.csv": "image,caption\na.jpg,x\nimages/a.jpg,y\n"}, "the same photo"),
        ({"captions.csv": "image,caption,split\na.jpg,x,train\na.jpg,y,test\n"}, "in both train and test"),
        ({}, "no caption file"),
        ({"a.csv": "", "b.csv": ""}, "several caption files"),
        ({"f.token": "a.jpg#0\tx\ny\n"}, "line 2: expected"),
        ({"f.token": "a.jpg#0\tx\na.jpg#1\t\n"}, "line 2: the caption is empty"),
        ({"c.json": '{"images": [\n{"id": 1},]}'}, "line 2.*not valid JSON"),
        ({"c.json": '{"annotations": [{"image_id": 1, "caption": "x", "caption": "y"}]}'}, "'caption' has two values"),
        ({"c.json": {"annotations": [{"image_id": 1, "bbox": []}]}}, r"annotations\[0\]: the caption is empty"),
        ({"c.json": {"annotations": [{"image_id": None, "caption": "x"}]}}, "the id or file name is 'None'"),
        ({"c.json": {**coco([1]), "images": coco([2])["images"]}}, r'not in "images" \(1\)'),
        ({"c.json": {**coco([1]), "annotations": []}}, "no captions"),
        ({"c.json": [{"image_id": 1, "caption": "x"}]}, "another shape"),
        ({"c.json": {"images": [{}]}}, "'filename' is missing"),
        ({"c.json": karpathy(["extra"])}, "unknown split 'extra'"),
    ],
)
def test_faults_name_their_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(make(tmp_path, {"images/a.jpg": "", **files}))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "raw"]), inner, max_size=2),
    max_leaves=3,
)


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@settings(max_examples=15)
@given(VALUES)
def test_any_value_anywhere_in_json_gives_captions_or_a_message(tmp_path, value):
    for data in coco([1]), karpathy(["train"]):
        for node, key in list(slots(data)):
            node[key], kept = value, node[key]
            try:
                entries = read_annotations(make(tmp_path, {"c.json": data}) / "c.json", lambda _: None)
            except InputError as error:
                assert "c.json" in str(error)
            else:
                assert all(entry.id and entry.captions and all(entry.captions) for entry in entries)
            node[key] = kept


def test_real_flickr8k(shared):
    photos, notices = read(shared / "data/flickr8k")
    assert Counter(photo.split for photo in photos) == {"train": 6000, "val": 1000, "test": 1000}
    assert {len(photo.captions) for photo in photos} == {5}
    assert "1 captioned" in notices and "91 photos" in notices


def test_real_coco_equals_pycocotools(shared):
    from pycocotools.coco import COCO

    oracle = COCO(shared / "data/coco_sample/annotations/captions_train2017.json")
    photos, _ = read(shared / "data/coco_sample")
    expected = {key: tuple(" ".join(n["caption"].split()) for n in notes) for key, notes in oracle.imgToAnns.items()}
    assert {photo.coco_id: photo.captions for photo in photos} == expected
    assert all(photo.path.is_file() and coco_id(photo.id) == photo.coco_id for photo in photos)


def metadata(suffix, folder):
    if suffix == "csv":
        return "file_name,text\n" + "".join(f"{name}.jpg,{name} in {folder}\n" for name in "ab")
    return "\n".join(json.dumps({"file_name": f"{name}.jpg", "text": f"{name} in {folder}"}) for name in "ab")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "folders", [{"train": "train", "validation": "val", "eval_2": "test"}, {"train": "train", "dev": "val"}]
)
def test_an_imagefolder_whose_parts_repeat_their_file_names(tmp_path, suffix, folders):
    make(tmp_path, {"dataset_infos.json": {"default": {}}})
    for folder in folders:
        make(tmp_path / "data" / folder, {"a.jpg": "", "b.jpg": "", f"metadata.{suffix}": metadata(suffix, folder)})
    photos, _ = read(tmp_path)
    assert len(photos) == 2 * len(folders)
    for photo in photos:
        folder = photo.path.parent.name
        assert (photo.captions, photo.split) == ((f"{photo.path.stem} in {folder}",), folders[folder])


def test_a_train_folder_alone_is_split_like_any_table(tmp_path):
    rows = [{"file_name": f"{number}.png", "caption": ["x", "y"]} for number in range(10)]
    make(tmp_path / "train", {"metadata.jsonl": "\n".join(map(json.dumps, rows))} | {r["file_name"]: "" for r in rows})
    photos, _ = read(tmp_path)
    assert Counter(photo.split for photo in photos) == {"train": 7, "val": 1, "test": 2}
    assert {photo.captions for photo in photos} == {("x", "y")}
    assert read(tmp_path / "train/metadata.jsonl")[0] == photos


def test_one_table_keeps_its_own_split_and_names_the_folders(tmp_path):
    names = ["train/a.jpg", "test/b.jpg"]
    make(tmp_path, {"metadata.csv": "file_name,text\n" + "".join(f"{n},x\n" for n in names)} | dict.fromkeys(names, ""))
    photos, notices = read(tmp_path)
    assert {photo.split for photo in photos} == {"train"} and "named like a split" in notices


def test_sidecar_files(tmp_path):
    make(tmp_path, dict.fromkeys(["train/a.1.JPG", "train/b.png", "train/none.jpg", "val/c.jpg", "val/d.jpg"], ""))
    texts = {
        "train/a.1.txt": "\ufeffone\r\n\r\ntwo\r\n",
        "train/b.png.txt": "b",
        "val/c.caption": "c",
        "val/d.txt": "\n",
    }
    make(tmp_path, texts | {"README.txt": "x", "00000_stats.json": {"count": 5}})
    photos, notices = read(tmp_path)
    expected = [("a.1.JPG", ("one", "two"), "train"), ("b.png", ("b",), "train"), ("c.jpg", ("c",), "val")]
    assert [(photo.id, photo.captions, photo.split) for photo in photos] == expected
    assert "2 photos have no caption" in notices and "several lines" in notices

    # A table of captions comes first.
    make(tmp_path, {"00000_stats.json": [{"image": "b.png", "caption": "listed"}]})
    assert [photo.captions for photo in read(tmp_path)[0]] == [("listed",)]


def test_yolos_boxes_are_no_captions(tmp_path):
    with pytest.raises(InputError, match="a.txt, line 1: no words"):
        read(make(tmp_path, {"a.jpg": "", "a.txt": "0 0.5 0.5 0.1 0.2"}))


@pytest.mark.parametrize(
    "content",
    [
        [{"image": "in/a.jpg", "image_id": "coco_1", "caption": text} for text in "xy"],  # BLIP's training file
        [{"image": "in/a.jpg", "caption": ["x", "y"]}],  # and its test file
        {"data": [{"image_id": "a", "image_path": "in/a.jpg", "caption_str": text} for text in "xy"]},  # TextCaps
    ],
)
def test_json_tables_of_photos(tmp_path, content):
    photos, _ = read(make(tmp_path, {"in/a.jpg": "", "my.json": content}))
    assert [(photo.id, photo.captions) for photo in photos] == [("a.jpg", ("x", "y"))]
