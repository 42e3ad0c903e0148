"""Users' images, captions and IDX files, as cameras, editors and spreadsheets save them."""

import gzip
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image, ImageOps

from fa_modules.training.data import fashion_mnist, folder, image_folder
from fa_modules.training.errors import InputError
from tests.training.runs import DIT, SAMPLES, losses, run

CAPTIONS = ["a red café, at night", 'the "blue" one']
CSV = 'file_name,text\na.png,"a red café, at night"\nb.JPG,"the ""blue"" one"\n'
JSONL = '{"file_name": "a.png", "text": "a red café, at night"}\n{"file_name": "b.JPG", "text": "the \\"blue\\" one"}\n'
DEBIAN_FILES = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "my photos"
    root.mkdir()
    Image.new("RGB", (20, 12), "red").save(root / "a.png")
    Image.new("RGB", (9, 30), "blue").save(root / "b.JPG")
    return root


def load(root, **settings):
    return folder(root=root, **{"image_size": 8, "channels": 3, "caption_column": None, "flip": False} | settings)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def sixteen_bit(dtype):
    return Image.fromarray(numpy.full((10, 10), 100 * 257, dtype))


def transparent_palette():
    image = Image.new("P", (10, 10), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (10, 10), 100), (100, 100, 100)),
        ("bilevel.bmp", Image.new("1", (3, 3), 1), (255, 255, 255)),
        ("alpha.PNG", Image.new("RGBA", (10, 10), (200, 0, 0, 128)), (227, 127, 127)),
        ("grey-alpha.png", Image.new("LA", (10, 10), (0, 0)), (255, 255, 255)),
        ("palette.gif", transparent_palette(), (255, 255, 255)),
        ("cmyk.jpeg", Image.new("CMYK", (40, 50), (255, 0, 0, 0)), (0, 255, 255)),
        ("cmyk.tif", Image.new("CMYK", (10, 10), (0, 255, 0, 0)), (255, 0, 255)),
        ("deep.png", sixteen_bit("<u2"), (100, 100, 100)),
        ("deep.TIFF", sixteen_bit(">u2"), (100, 100, 100)),
        ("deep.pgm", sixteen_bit("<u2"), (100, 100, 100)),
        ("float.tif", Image.new("F", (10, 10), 0.4), (102, 102, 102)),
        ("one pixel é.webp", Image.new("RGB", (1, 1), (0, 128, 0)), (0, 128, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_image_has_the_colour_that_a_viewer_shows(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    pixels, _ = load(tmp_path)[0]
    torch.testing.assert_close(pixels.int(), torch.tensor(colour).int().view(3, 1, 1).expand(3, 8, 8), rtol=0, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_photo_is_turned_upright_and_cropped_to_its_centre(tmp_path, suffix):
    stored = numpy.zeros((192, 64), numpy.uint8)
    stored[:, :32] = 255  # the camera was held sideways: the left of the file is the top of the scene
    stored[:32] = stored[-32:] = 128  # outside the central square
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save(tmp_path / f"photo.{suffix}", exif=exif)
    pixels = load(tmp_path, channels=1)[0][0][0]
    assert pixels[:3].min() > 235 and pixels[5:].max() < 20


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_read_beside_a_tag_of_the_wrong_type(tmp_path, orientation):
    stored, sound = Image.fromarray(numpy.arange(64, dtype=numpy.uint8).reshape(8, 8)), Image.Exif()
    sound[0x0112] = orientation
    stored.save(tmp_path / "a.png", exif=sound)
    tags = struct.pack("<HHII", 0x0112, 3, 1, orientation) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # as text
    stored.save(tmp_path / "b.png", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    with Image.open(tmp_path / "a.png") as file:
        expected = numpy.array(ImageOps.exif_transpose(file)).tolist()
    assert load(tmp_path, channels=1)[1][0][0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "image", "options", "grey"),
    [
        ("junk-exif.png", Image.new("L", (8, 8), 100), {"exif": b"Exif\0\0junkjunk"}, 100),
        ("junk-profile.tif", Image.new("CMYK", (8, 8), (0, 0, 0, 155)), {"icc_profile": b"junk"}, 100),
        ("large-profile.png", Image.new("L", (8, 8), 100), {"icc_profile": bytes(1_500_000)}, 100),
        ("zero-is-white.tif", sixteen_bit("<u2"), {"tiffinfo": {262: 0}}, 155),
        ("transparent.png", sixteen_bit("<u2"), {"transparency": 100 * 257}, 255),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tags_are_treated_as_a_viewer_treats_them(tmp_path, name, image, options, grey):
    image.save(tmp_path / name, **options)
    assert load(tmp_path)[0][0].unique().tolist() == [grey]


def test_images_beyond_the_cache_and_flipped_ones_are_the_same_images(tmp_path, monkeypatch):
    Image.linear_gradient("L").rotate(90).save(tmp_path / "ramp.png")
    cached = load(tmp_path)[0][0]
    monkeypatch.setattr(image_folder, "MAX_CACHED_BYTES", 0)
    data = load(tmp_path, flip=True)
    torch.manual_seed(0)
    drawn = {tuple(data[0][0].flatten().tolist()) for _ in range(20)}
    assert drawn == {tuple(image.flatten().tolist()) for image in (cached, cached.flip(-1))} and len(drawn) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", CSV),
        ("Metadata.CSV", "\ufeff" + CSV.replace("file_name,text", " File Name , TEXT ").replace("\n", "\r\n")),
        ("metadata.csv", CSV.replace("\n", "\r")),
        ("metadata.csv", CSV.encode("utf-16")),
        ("metadata.csv", CSV.encode("cp1252")),
        ("metadata.csv", unicodedata.normalize("NFD", CSV)),
        ("metadata.csv", 'sep=;\nfile_name;caption\n\na.png;a red café, at night\n;\nb.JPG;the "blue" one\n\n'),
        ("metadata.csv", 'My photos\n\ntext\tfile_name\t\na red café, at night\tA.PNG\t\nthe "blue" one\t.\\b.jpg\t\n'),
        ("metadata.csv", ',id,file_name,prompt\n0,7,a,"a red café,\nat night"\n1,8,b,"the ""blue"" one"'),
        ("metadata.csv", CSV + CSV),
        ("metadata.jsonl", JSONL),
        ("metadata.jsonl", JSONL.replace("night", "night\\u0000")),
        ("metadata.jsonl", JSONL.replace("}", ', "score": NaN}') + '{"file_name": "a.png", "text": NaN}'),
        ("METADATA.jsonl", "\ufeff\r\n" + JSONL.replace('"text"', '"Text"').replace("\n", "\r\n\r\n")),
        ("metadata.jsonl", JSONL.replace("é", "\\u00e9").replace('", "', '",\n  "')),
    ],
)
def test_tables_give_the_same_captions(root, name, content):
    write(root / name, content)
    assert load(root).captions == CAPTIONS


def test_half_of_an_emoji_does_not_stop_the_run_that_meets_it(root):
    write(root / "metadata.jsonl", '{"file_name": "a.png", "text": "red \\ud83d\\ude00\\ud83d"}')
    assert load(root).captions == ["red \N{GRINNING FACE}\N{REPLACEMENT CHARACTER}", ""]


def test_side_files_give_captions_and_clutter_is_ignored(root, caplog):
    write(root / "A.TXT", "\ufeffa red café,\r\nat night\r\n")
    write(root / "b.JPG.txt", CAPTIONS[1].encode("utf-16"))
    for clutter in ("._a.png", "Thumbs.db", "README.txt", "phone.HEIC"):
        write(root / clutter, b"\0\1")
    (root / "loop").symlink_to(root)
    assert load(root).captions == CAPTIONS
    assert "phone.HEIC" in caplog.text


def test_each_subfolder_may_have_its_own_table(root, caplog):
    (root / "train").mkdir()
    Image.new("L", (8, 8)).save(root / "train" / unicodedata.normalize("NFD", "é.png"))
    write(root / "train" / "metadata.csv", "file_name,text\né.png,007\n")
    assert load(root).captions == ["", "", "007"]
    assert "no caption" in caplog.text and "b.JPG" in caplog.text


@pytest.mark.parametrize("table", ["file_name\na.png\n", "file_name,text\na.png,\n"])
def test_a_table_without_captions_is_named(root, table, caplog):
    write(root / "metadata.csv", table)
    assert load(root).captions == ["", ""] and "metadata.csv holds no captions" in caplog.text


def test_the_caption_column_can_be_chosen(root):
    write(root / "metadata.csv", "file_name,English,Français\na.png,red,rouge\nb.JPG,blue,bleu\n")
    assert load(root, caption_column="français").captions == ["rouge", "bleu"]
    with pytest.raises(InputError, match=r"could be in english or français. Set data.caption_column"):
        load(root)
    with pytest.raises(InputError, match=r"data.caption_column: expected one of english, français .* got 'german'"):
        load(root, caption_column="german")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", CSV + "c.png,gone\n", "line 4: there is no image 'c.png'"),
        ("metadata.csv", CSV + "a.png,green\n", "line 4: gives a.png another caption than .*line 2"),
        ("metadata.csv", CSV + ",nameless\n", "line 4: expected the name of an image"),
        ("metadata.csv", "file_name,text\na.png,red, at night\n", "line 2: has more cells"),
        ("metadata.csv", "file_name,text,\na.png,red, at night\n", "line 2: has more cells"),
        ("metadata.csv", 'file_name,text\na.png,"red\nb.JPG,blue\n', "line 2: has a quote that is not closed"),
        ("metadata.csv", "file_name,text,caption\na.png,red,rouge\n", "could be in text or caption"),
        ("metadata.csv", "file_name,text,Text\na.png,red,rouge\n", "line 2: has two different values"),
        ("metadata.csv", "a.png,red\n", "expected a header with a column named file_name, got 'a.png,red'"),
        ("metadata.csv", "file_name,text\n", "has no rows"),
        ("metadata.csv", b"PK\3\4\0\0", "is not plain text"),
        ("metadata.jsonl", JSONL + '\n{"file_name": ', "line 4: is not valid JSON"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": ["red", "rouge"]}', "line 1: expected one caption"),
        ("metadata.jsonl", '{"file_name": "a.png", "text": "red", "text": "rouge"}', "line 1: has two different"),
        ("metadata.jsonl", '{"photo": "a.png"}', "expected a column named file_name, got photo"),
    ],
)
def test_a_faulty_table_is_named_with_its_line(root, name, content, message):
    write(root / name, content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(root)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def save_16_bit_colour(path, colour):
    """Pillow cannot write these."""
    header = chunk(b"IHDR", struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0))
    rows = zlib.compress((b"\0" + struct.pack(">3H", *colour) * 8) * 8)
    write(path, b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def test_twelve_bits_in_a_16_bit_file_are_named_and_scaled_on_request(tmp_path, caplog):
    Image.fromarray(numpy.full((8, 8), 1606, "<u2")).save(tmp_path / "a.png")
    save_16_bit_colour(tmp_path / "b.png", (4095, 1606, 80))
    with pytest.raises(InputError, match=r"a.png: is a 16-bit image.* 12 bits.* Set data.white_level=4095"):
        load(tmp_path)
    assert [pixels[:, 0, 0].tolist() for pixels, _ in load(tmp_path, white_level=4095)] == [[100] * 3, [255, 100, 5]]
    assert [pixels[:, 0, 0].tolist() for pixels, _ in load(tmp_path, white_level=65535)] == [[6] * 3, [16, 6, 0]]
    with pytest.raises(InputError, match=r"b.png: .*from 0 to 2000, got 80 to 4095"):
        load(tmp_path, white_level=2000)
    save_16_bit_colour(tmp_path / "b.png", (65535, 0, 0))
    assert len(load(tmp_path)) == 2 and "nearly black" in caplog.text


@pytest.mark.parametrize("boxes", ["0 0.5 0.5 0.25 1e-2\n17 .1 .2 .3 .4\n", "Car 0.00 0 -1.58 587.01 173.33\n"])
def test_label_files_are_not_taken_for_captions(root, boxes):
    write(root / "a.txt", boxes)
    write(root / "b.txt", "1984")
    with pytest.raises(InputError, match=r"a.txt: holds rows of numbers.*data.captions=table or none"):
        load(root)
    assert load(root, captions="files").captions == [" ".join(boxes.split()), "1984"]
    write(root / "metadata.csv", CSV)
    assert load(root, captions="table").captions == CAPTIONS and load(root, captions="none").captions == ["", ""]


@pytest.mark.parametrize(("column", "value"), [("id", "17"), ("Image ID", "cat_7"), ("taken", "2024-01-31")])
def test_a_column_of_bookkeeping_is_not_taken_for_captions(root, column, value):
    write(root / "metadata.csv", f"file_name,{column}\na.png,{value}\n")
    with pytest.raises(InputError, match=f"only other column.*'{value}'.*data.caption_column=.*data.captions="):
        load(root)
    assert load(root, caption_column=column).captions == [value, ""]


@pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")
def test_a_guessed_encoding_is_logged_with_the_key_that_overrides_it(root, tmp_path):
    write(root / "a.txt", "красный".encode("cp1251"))
    log = (
        run(tmp_path / "run", *DIT, "data=folder", f"data.root={root}", "data.image_size=8") / "train.log"
    ).read_text()
    assert "read as windows-1252" in log and "data.encoding" in log and "a.txt: 'êðàñíûé'" in log
    assert load(root, encoding="cp1251").captions == ["красный", ""]
    for encoding, message in {"utf-8": r"a.txt: cannot be decoded", "russian": "data.encoding: expected"}.items():
        with pytest.raises(InputError, match=message):
            load(root, encoding=encoding)


def png_header(width, height):
    """A PNG that only claims its size: reading past the header would fail with another message."""

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


def test_every_broken_or_absurd_image_is_named_before_training(root, tmp_path):
    Image.effect_noise((64, 64), 50).save(root / "cut.jpg")
    write(root / "cut.jpg", (root / "cut.jpg").read_bytes()[:900])
    write(root / "empty.png", b"")
    write(root / "huge.png", png_header(12_000, 12_000))
    write(root / "vast.png", png_header(100_000, 100_000))
    (root / "link.png").symlink_to(root / "gone.png")
    Image.new("F", (8, 8), 300.0).save(root / "unscaled.tif")
    with pytest.raises(InputError) as error:
        run(tmp_path / "run", *DIT, "data=folder", f"data.root='{root}'")
    faults = dict(line.strip().removeprefix(f"{root}/").split(": ", 1) for line in str(error.value).splitlines()[1:])
    assert list(faults) == ["cut.jpg", "empty.png", "huge.png", "link.png", "unscaled.tif", "vast.png"]
    assert all("more than 128,000,000 pixels" in faults[name] for name in ("huge.png", "vast.png"))
    assert not (tmp_path / "run").exists()


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"data.root: expected a folder of images"):
        load(tmp_path / "missing")
    with pytest.raises(InputError, match=r"data.root: found no images"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")
@pytest.mark.parametrize("inside", ["run", "."])
def test_a_folder_smaller_than_a_batch_trains_and_resumes_with_its_run_inside(root, inside):
    write(root / "metadata.csv", CSV)
    settings = [*DIT, *SAMPLES, "data=folder", f"data.root='{root}'", "data.image_size=8"]
    run(root / inside, *settings)
    assert list(losses(run(root / inside, *settings, "trainer.max_steps=3", "ckpt_path=last"))) == [1, 2, 3]
    assert (root / inside / "train.log").read_text().count("Data: 2 examples") == 2


def test_the_samples_folder_of_another_program_is_read(root):
    (root / "samples").mkdir()
    (root / "a.png").rename(root / "samples" / "a.png")
    for name in ("config.yaml", "train.log"):
        write(root / name, "mine")
    assert len(load(root)) == 2


IMAGES = b"\0\0\x08\x03" + struct.pack(">3I", 2, 2, 2) + bytes([0, 255, 0, 255, 255, 255, 0, 0])
LABELS = b"\0\0\x08\x01" + struct.pack(">I", 2) + bytes([9, 1])


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train-{}-idx{}-ubyte.gz", gzip.compress),
        ("train-{}-idx{}-ubyte.gz", bytes),
        ("TRAIN-{}.idx{}-ubyte", bytes),
        ("FashionMNIST/raw/train-{}-idx{}-ubyte", bytes),
    ],
)
def test_idx_files_are_read_packed_or_not(tmp_path, name, pack):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    write(tmp_path / name.format("images", 3), pack(IMAGES))
    write(tmp_path / name.format("labels", 1), pack(LABELS))
    data = fashion_mnist(root=tmp_path, image_size=2, channels=1)
    pixels, captions = data.collate([data[0], data[1]])
    assert captions == ["ankle boot", "trouser"] and pixels.flatten().tolist() == [-1, 1, -1, 1, 1, 1, -1, -1]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES[:-1], LABELS, "images.*expected 8 bytes for the shape .2, 2, 2., got 7"),
        (gzip.compress(IMAGES)[:-10], LABELS, "images.*cannot be read"),
        (LABELS, LABELS, "images.*expected an IDX file of bytes with 3 dimensions"),
        (IMAGES[:4] + b"\xff" * 12, LABELS, "images.*expected between 1 byte and 2 GiB"),
        (IMAGES, LABELS[:7] + b"\1\0", "labels.*a label for each of 2 images, got 1"),
        (IMAGES, LABELS[:-1] + b"\x0a", "labels.*from 0 to 9, got 10"),
        (IMAGES, None, "found no train-labels-idx1-ubyte.gz"),
    ],
    ids=range(7),
)
def test_a_faulty_idx_file_is_named(tmp_path, images, labels, message):
    write(tmp_path / "train-images-idx3-ubyte.gz", images)
    if labels:
        write(tmp_path / "train-labels-idx1-ubyte.gz", labels)
    with pytest.raises(InputError, match=message):
        fashion_mnist(root=tmp_path, image_size=2, channels=1)


@pytest.mark.skipif(not DEBIAN_FILES.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    data = fashion_mnist(root=DEBIAN_FILES, image_size=32, channels=3)
    pixels, captions = data.collate([data[0], data[1]])
    assert len(data) == 60_000 and captions == ["ankle boot", "t-shirt"] and pixels.shape == (2, 3, 32, 32)
