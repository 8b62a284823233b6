"""Pictures as cameras, scanners and laboratories save them. The files are built here byte by byte, not by Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features

from neuroprofile import Preprocess, load_images
from neuroprofile.images.reading.loading import images_for, load_for_shape
from neuroprofile.storage.files import digest

COLOUR = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
TEN_BITS = np.dstack([np.random.default_rng(k).permutation(1024).reshape(32, 32) for k in range(3)])
# What is stored under each EXIF orientation, for a picture that is then upright.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def png(path, values):
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 8 * values.itemsize, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)
    parts = [b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows))]
    path.write_bytes(b"".join([*parts, chunk(b"IEND", b"")]))
    return path


def tiff(path, values, order="<", packed=False, **more):
    height, width, channels = values.shape
    body = values.astype(values.dtype.newbyteorder(order)).tobytes()
    body = zlib.compress(body) if packed else body
    body += b"\0" * (len(body) % 2)
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 8 if packed else 1,
        262: 1 + (channels > 1),
    }
    tags |= {273: 8, 277: channels, 278: height, 279: len(body), 339: " uif".index(values.dtype.kind)}
    tags |= {int(name[1:]): value for name, value in more.items()}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    path.write_bytes(start + body + struct.pack(f"{order}H", len(tags)) + entries + b"\0" * 4)
    return path


def read(path, **preprocess):
    return load_images(path, preprocess=Preprocess(**preprocess)).images[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda folder, x: png(folder / "a.png", x),
        *(
            lambda folder, x, order=order, packed=packed: tiff(folder / "a.tif", x, order, packed)
            for order in "<>"
            for packed in (False, True)
        ),
    ],
)
def test_10_bits_in_16_keep_every_level_and_the_user_sets_the_range(tmp_path, save):
    values = TEN_BITS[..., :1].astype(np.uint16)
    path = save(tmp_path, values)
    with pytest.warns(
        match="0 to 65535 read as 0 to 255, but their largest value is only 1023. .* --bits 10"
    ):
        assert read(path) == pytest.approx(values / 257)
    assert read(path, bits=10) == pytest.approx(values * (255 / 1023))
    assert "0 to 1023 read as 0 to 255" in repr(load_images(path, preprocess=Preprocess(bits=10)))
    with pytest.raises(ValueError, match=r"a\.\w+ .* holds the value 1023, .* not fit in 8 bits.*--bits"):
        read(path, bits=8)


def test_a_deep_picture_late_in_a_folder_is_not_rounded(tmp_path):
    png(tmp_path / "a.png", COLOUR)
    png(tmp_path / "b.png", deep := COLOUR[..., :1].astype(np.uint16) * 200 + 3)
    assert load_images(tmp_path, lazy=True).images[:] == pytest.approx(
        np.array([COLOUR, deep.repeat(3, 2) / 257])
    )


def test_16_bit_colour_is_refused_by_name(tmp_path):
    deep = TEN_BITS.astype(np.uint16)
    for path in (
        png(tmp_path / "a.png", deep),
        png(tmp_path / "b.png", deep[..., :2]),
        tiff(tmp_path / "a.tif", deep),
    ):
        with pytest.raises(ValueError, match="16-bit colour"):
            read(path)


def test_a_file_that_states_its_range_is_read_by_it(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 1023\n" + np.array([0, 341, 1023], ">u2").tobytes())
    assert read(tmp_path / "a.pgm", bits=10).ravel() == pytest.approx([0, 85, 255], abs=0.01)
    inverted = tiff(tmp_path / "a.tif", np.array([[[0], [65535]]], np.uint16), t262=0)
    assert read(inverted).ravel().tolist() == [255, 0]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.float32])
def test_signed_values_stay_as_they_are(tmp_path, dtype, order, packed):
    values = (np.array([[[-128], [-1]], [[0], [127]]]) * (1 if dtype == np.int8 else 201)).astype(dtype)
    assert read(tiff(tmp_path / "a.tif", values, order, packed)).tolist() == values.tolist()


def test_large_unsigned_values_do_not_wrap(tmp_path):
    assert read(tiff(tmp_path / "a.tif", np.array([[[3 << 30]]], np.uint32))).item() == 3 << 30


def test_lab_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tif .* Lab is not"):
        read(tiff(tmp_path / "a.tif", COLOUR, t262=8))


@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_in_every_format(tmp_path, orientation):
    blocks = COLOUR.repeat(16, axis=0).repeat(16, axis=1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    lossy = {"jpg": {"quality": 100, "subsampling": 0}} | (
        {"avif": {"quality": 100}} if features.check("avif") else {}
    )
    for suffix, options in ({"png": {}, "webp": {"lossless": True}} | lossy).items():
        Image.fromarray(STORED[orientation](blocks)).save(
            path := tmp_path / f"a.{suffix}", exif=exif, **options
        )
        assert read(path)[8::16, 8::16].astype(int) == pytest.approx(COLOUR, abs=4 * (suffix in lossy)), (
            suffix
        )
    for values, scale in (
        (COLOUR, 1),
        (COLOUR[..., :1], 1),
        (COLOUR[..., :1] * np.uint16(257), 257),
    ):
        for packed in (False, True):
            path = tiff(tmp_path / "a.tif", STORED[orientation](values), packed=packed, t274=orientation)
            assert read(path).tolist() == (values / scale).tolist()


def test_an_exif_tag_of_the_wrong_type_costs_neither_pixels_nor_orientation(tmp_path):
    # The orientation, and a resolution written as text.
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + b"\0" * 4
    Image.fromarray(COLOUR).save(tmp_path / "plain.jpg")
    Image.fromarray(COLOUR).save(tmp_path / "a.jpg", exif=block)
    assert read(tmp_path / "a.jpg").tolist() == np.rot90(read(tmp_path / "plain.jpg"), -1).tolist()


def test_damaged_pixels_are_still_refused(tmp_path):
    path = png(tmp_path / "a.png", TEN_BITS.astype(np.uint8))
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(ValueError, match=r"a\.png cannot be read"):
        read(path)


def test_linked_folders_are_read_and_a_loop_is_refused(tmp_path):
    for name in ("set/cat", "set/dog", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        png(tmp_path / name / "a.png", COLOUR)
    (tmp_path / "set/cat/more").symlink_to(tmp_path / "elsewhere")
    assert load_images(tmp_path / "set").sources == ["cat/a.png", "cat/more/a.png", "dog/a.png"]
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set")
    for walk in (load_images, digest):
        with pytest.raises(ValueError, match=r"back is a link .* a loop"):
            walk(tmp_path / "set")


def test_mixed_sizes_as_keras_folder_loader_gives_them(tmp_path):
    from neuroprofile.models.keras import keras

    (tmp_path / "a").mkdir()
    for k, shape in enumerate([(50, 37, 3), (9, 11, 3), (16, 20, 3)]):
        png(tmp_path / f"a/{k}.png", np.random.default_rng(k).integers(256, size=shape, dtype=np.uint8))
    ((expected, _),) = keras.utils.image_dataset_from_directory(
        tmp_path, image_size=(16, 20), shuffle=False, verbose=False
    )
    for options in (
        {"shape": (16, 20), "preprocess": Preprocess(interpolation="keras")},
        {"preprocess": Preprocess(resize=(16, 20), interpolation="keras")},
    ):
        assert load_images(tmp_path, **options).images == pytest.approx(expected.numpy(), abs=2e-3)


TWELVE_BITS = (TEN_BITS[..., :1] * 4).astype(np.uint16)


class Pictures:
    """A data set object with these values as its images."""

    def __init__(self, *images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return {"image": self.images[row], "label": 0}


def test_12_bit_pictures_reach_no_model_by_any_way_in(tmp_path):
    path = png(tmp_path / "a.png", TWELVE_BITS)
    content = path.read_bytes()
    picture = Image.fromarray(TWELVE_BITS[..., 0])
    undecoded = [{"bytes": content, "path": None}, {"bytes": None, "path": str(path)}]
    data_sets = [Pictures(image) for image in (picture, *undecoded)]
    for given in (path, tmp_path, content, io.BytesIO(content), picture, [picture], *data_sets):
        with pytest.raises(ValueError, match="--bits 12"):
            images_for(given, (32, 32, 1), Preprocess()).images[:]
        images = images_for(given, (32, 32, 1), Preprocess(bits=12)).images[:]
        assert images[0] == pytest.approx(TWELVE_BITS * (255 / 4095))
    for data_set in data_sets:
        with pytest.raises(ValueError, match="--bits 12"):
            load_for_shape(data_set, (32, 32, 1))
        with pytest.warns(match="--bits 12"):
            load_images(data_set)


def test_one_12_bit_tiff_among_many_of_8_bits_is_found(tmp_path):
    for row in range(100):
        tiff(tmp_path / f"{row:03}.tif", TWELVE_BITS if row == 1 else TWELVE_BITS.astype(np.uint8))
    with pytest.raises(ValueError, match="--bits 12"):
        load_for_shape(tmp_path, (32, 32, 1))


def test_a_bright_picture_vouches_for_a_test_set_but_not_for_pictures_to_score(tmp_path):
    png(tmp_path / "a.png", TWELVE_BITS * 16)
    png(tmp_path / "b.png", TWELVE_BITS)
    assert load_for_shape(tmp_path, (32, 32, 1)).images[1] == pytest.approx(TWELVE_BITS / 257)
    with pytest.raises(ValueError, match=r"b\.png .* --bits 12"):
        images_for(tmp_path, (32, 32, 1), Preprocess()).images[:]


JUNK_EXIF = [b"junk", b"II*\0", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", b"II+\0" + b"\7" * 9]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("junk", JUNK_EXIF)
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", *(["avif"] if features.check("avif") else [])])
def test_a_picture_loads_whatever_its_exif_block_holds(tmp_path, suffix, junk):
    exif = Image.Exif()
    exif[0x010F] = "A maker of cameras"
    block = exif.tobytes()[6:]
    junk = junk.ljust(len(block), b"\xfe")
    Image.fromarray(COLOUR).save(tmp_path / f"sound.{suffix}", exif=exif, dpi=(72, 72))
    content = (tmp_path / f"sound.{suffix}").read_bytes()
    if suffix == "png":  # its chunks have checksums
        damaged = content.replace(chunk(b"eXIf", block), chunk(b"eXIf", junk))
    else:
        damaged = content.replace(block, junk)
    assert damaged != content
    (tmp_path / f"junk.{suffix}").write_bytes(damaged)
    expected = read(tmp_path / f"sound.{suffix}")
    assert np.array_equal(read(tmp_path / f"junk.{suffix}"), expected)
    assert np.array_equal(images_for(damaged, COLOUR.shape, Preprocess()).images[0], expected)


def test_a_png_loads_although_its_exif_chunk_fails_its_checksum(tmp_path):
    path = png(tmp_path / "a.png", COLOUR)
    content = path.read_bytes()
    end_of_header = 33
    path.write_bytes(
        content[:end_of_header] + chunk(b"eXIf", b"junk")[:-4] + bytes(4) + content[end_of_header:]
    )
    assert np.array_equal(read(path), COLOUR)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("offset", [1, 9, 60_000])
def test_a_tiff_loads_although_its_exif_directory_is_junk(tmp_path, offset):
    assert np.array_equal(read(tiff(tmp_path / "a.tif", np.rot90(COLOUR), t274=6, t34665=offset)), COLOUR)
