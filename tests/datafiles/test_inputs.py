"""Each kind of file gives the array that NumPy's own gives, or an error that names the cause."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tensorkiln.datafiles import Conversion, Inputs, read_labels
from tensorkiln.errors import InputError
from tensorkiln.tensors import Preparation, TensorSpec

REAL = TensorSpec("x", "float32", (1, 3))
CODED = TensorSpec("x", "int8", (1, 3), 0.5, 2)
ROWS = np.float32([[0.5, -1.25, 3], [1e-3, 20, -0.75]])
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def read(path, spec, values=None, **conversion):
    batch = Inputs(path, Conversion(values=values, **conversion)).batch([spec])
    return np.concatenate([sample for (sample,) in batch])


def written(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    "data",
    [
        "0.5,-1.25,3\n0.001,20,-0.75\n",
        "\ufeff0.5,-1.25,3\r\n1E-03,20,-.75",
        "0.5, -1.25, 3\r0.001, +20, \N{MINUS SIGN}0.75\r",
        "sep=;\nRun 7;;\n\na;b;c\n0,5;-1,25;3;\n;;\n0,001;20;-0,75;\n;;;\n",
        '"0,5","-1,25",3\n"0,001",20,"-0,75"\n',
        ",0,1,2\n0,0.5,-1.25,3\n1,0.001,20,-0.75\n",
        '"","x","y","z"\n"1",0.5,-1.25,3\n"2",0.001,20,-0.75\n',
        "°C,µs,é\r\n0.5,-1.25,3\r\n0.001,20,-0.75\r\n".encode("cp1252"),
        "a\tb\tc\r\n0.5\t-1.25\t3\r\n0.001\t20\t-0.75\r\n".encode("utf-16"),
    ],
)
def test_tables_as_they_are_saved(tmp_path, data):
    np.testing.assert_array_equal(read(written(tmp_path / "x.CSV", data), REAL), ROWS)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("1;2,500;3\n", "line 1 has '2,500', whose comma could mark decimals or thousands"),
        ("1.5;2,5;3\n", "could mark decimals or thousands"),
        ("1,2,3\n4,,6\n", "cannot hold NaN"),
        ("1,2,3\n4,5\n", "line 2 has 2 values, but line 1 3"),
        ("1,2,cat\n", "line 1 has 'cat'"),
        ("a,b,c,d\n1,2,3,4\n", "pick them with --columns from a, b, c, d"),
        ("t,u,x,y\n1,2,3,4\n", "pick them with --columns"),
        ("id,a,b\n1,2,3\n", "has 2 value"),
        ("a,b,label\n1,2,3\n", "has 2 value"),
        ("a,b\n1,2,3\n4,5,6\n", "line 1 names 2 columns, but the rows below have 3"),
        ("0,1,2,3\n5,5,5,5\n", "column numbers"),
        ("1,2\n", "2 value.s. on each row, but a sample of input x .* has 3"),
        ("a,b,c\n", "no rows of numbers"),
        ("1,2,3\n", "--values raw|real"),
        ("1.0,2.0,3e0\n", "--values raw|real"),
        ("nan,2,3\n", "cannot hold NaN"),
    ],
)
def test_tables_that_could_mean_two_things_or_none(tmp_path, text, phrase):
    with pytest.raises(InputError, match=phrase):
        read(written(tmp_path / "x.csv", text), CODED)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("cell", ["0.5", "7"])
def test_pandas_default_header_is_never_a_sample(tmp_path, width, cell):
    spec, numbers = TensorSpec("x", "float32", (1, width)), [*map(str, range(width))]
    text = ",".join(numbers) + "\n" + ",".join([cell] * width) + "\n"
    with pytest.raises(InputError, match=r"line 1 looks like column numbers.*header=False"):
        read(written(tmp_path / "x.csv", text), spec)
    named = ",".join("abcd"[:width]) + "\n" + text
    assert read(written(tmp_path / "x.csv", named), spec)[0].tolist() == [*range(width)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n,2.5,\n4,,6\n",
        ",2.5,\n4,,6\n",
        "a;b;c\nNA;2,5;#N/A\n4;nan;6\n",
        ",a,b,c\n17,,2.5,\n3,4,,6\n",
        "Unnamed: 0,a,b,c,Label\n0,,2.5,,cat\n1,4,,6,dog\n",
        "target,id,a,b,c\n1,7,,2.5,\n0,9,4,,6\n",
        "a,b,c,note\nm,kg,s,\n,2.5,,first\n4,,6,\n",
        "400,410,420,label\n,2.5,,1\n4,,6,0\n",
    ],
)
def test_gaps_are_nan_and_indexes_and_labels_are_no_features(tmp_path, text):
    wanted = [[np.nan, 2.5, np.nan], [4, np.nan, 6]]
    np.testing.assert_array_equal(read(written(tmp_path / "x.csv", text), REAL), wanted)


def test_columns_by_name(tmp_path):
    path = written(tmp_path / "a.csv", "when,z,x,y\nnoon,3,1,2\n")
    assert read(path, REAL, columns=["x", "y", "z"]).tolist() == [[1, 2, 3]]
    named = replace(REAL, preparation=Preparation(columns=("X", "Y", "Z")))
    assert read(path, named).tolist() == [[1, 2, 3]]
    with pytest.raises(InputError, match="no column 'X', only a, b, c"):
        read(written(path, "a,b,c\n1,2,3\n"), named)
    written(tmp_path / "b.csv", "c,a,b\n6.5,4,5\n")
    assert read(tmp_path, REAL).tolist() == [[1, 2, 3], [4, 5, 6.5]]


def test_one_table_serves_inputs_that_are_named_for_its_columns(tmp_path):
    specs = [
        TensorSpec("mass__kg_", "float32", (1, 1)),
        TensorSpec("colour", "int32", (1, 1), classes=("blue", "red")),
    ]
    path = written(tmp_path / "x.csv", "colour,label,Mass (kg)\nred,0,1.5\nblue,1,2\n")
    batch = Inputs(path, Conversion()).batch(specs)
    assert [[array.item() for array in sample] for sample in batch] == [[1.5, 1], [2, 0]]


@pytest.mark.parametrize(
    "names",
    [
        ["1", "2", "10", "11"],
        ["cat.9", "cat.10", "dog.2", "dog.11"],
        ["0a7c", "10f3e", "2b8d4", "9e1"],  # hashes, which no one sorts as numbers
    ],
)
def test_numbered_files_go_in_the_order_of_their_numbers(tmp_path, names):
    for index, name in enumerate(names):
        np.save(tmp_path / f"{name}.npy", np.full(3, index, "f4"))
    assert read(tmp_path, REAL)[:, 0].tolist() == [0, 1, 2, 3]
    globbed = Inputs(sorted(tmp_path.iterdir()), Conversion(), is_data_set=True).batch([REAL])
    assert [sample[0, 0] for (sample,) in globbed] == [0, 1, 2, 3]


def test_a_sample_in_an_unread_format_is_not_left_out(tmp_path):
    for name in ("a.png", "b.bmp"):
        Image.fromarray(PIXELS).save(tmp_path / name)
    with pytest.raises(InputError, match=r"b\.bmp seems to be a sample"):
        Inputs(tmp_path, Conversion())


def test_whole_numbers_once_their_meaning_is_given(tmp_path):
    path = written(tmp_path / "x.csv", "1,2,-3\n")
    assert read(path, CODED, "raw").tolist() == [[1, 2, -3]]
    assert read(path, CODED, "real").tolist() == [[4, 6, -4]]
    with pytest.warns(UserWarning, match="1 of 3 values .* clipped"):
        assert read(path, CODED, scale=30).tolist() == [[62, 122, -128]]


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
def test_numpy_files_of_any_float_and_byte_order(tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.asfortranarray(ROWS.astype(dtype)))
    np.savez(tmp_path / "x.npz", ROWS.astype(dtype))
    for name in ("x.npy", "x.npz"):
        np.testing.assert_array_equal(read(tmp_path / name, REAL), ROWS)


def test_an_archive_by_input_name(tmp_path):
    specs = [REAL, TensorSpec("y", "float32", (1, 3))]
    np.savez(tmp_path / "x.npz", labels=[1, 2], y=-ROWS, x=ROWS)
    batch = Inputs(tmp_path / "x.npz", Conversion()).batch(specs)
    np.testing.assert_array_equal(batch[1], [ROWS[1:], -ROWS[1:]])
    np.savez(tmp_path / "x.npz", x=ROWS)
    with pytest.raises(InputError, match="no array named 'y', only x"):
        Inputs(tmp_path / "x.npz", Conversion()).batch(specs)


def test_pickles_never(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    np.savez(tmp_path / "b.npz", x=np.array([{}], object))
    for name in ("c.npy", "d.npz", "e.pkl"):
        written(tmp_path / name, pickle.dumps(ROWS))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="file of numbers"):
            read(path, REAL)


def test_raw_files(tmp_path):
    path = written(tmp_path / "x.bin", bytes([0, 127, 255, 1, 2, 128]))
    assert read(path, CODED).tolist() == [[0, 127, -1], [1, 2, -128]]
    shifted = read(path, CODED, "raw", bin_type="uint8", offset=-128)
    assert shifted.tolist() == [[-128, -1, 127], [-127, -126, 0]]
    with pytest.raises(InputError, match=r"has 6 bytes, but a sample .* has 12"):
        read(path, REAL)


def test_images_in_either_layout(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "x.png")
    last, first = (TensorSpec("x", "float32", shape) for shape in ((1, 4, 6, 3), (1, 3, 4, 6)))
    np.testing.assert_array_equal(read(path, last, scale=1)[0], PIXELS)
    scaled = read(path, first, scale=1 / 127.5, offset=-1)[0]
    np.testing.assert_allclose(scaled, PIXELS.transpose(2, 0, 1) / 127.5 - 1, atol=1e-6)
    with pytest.raises(InputError, match="--values raw"):
        read(path, TensorSpec("x", "uint8", (1, 4, 6, 3), 0.1))
    with pytest.raises(InputError, match="has not the shape of one"):
        read(path, REAL)


def test_a_photograph_is_turned_and_resized_only_on_request(tmp_path):
    sideways, exif = np.zeros((32, 16), np.uint8), Image.Exif()
    sideways[:16], exif[0x112] = 200, 6  # its top is at the left
    Image.fromarray(sideways).save(path := tmp_path / "x.jpg", exif=exif)
    spec = TensorSpec("x", "float32", (1, 4, 8, 1))
    with pytest.raises(InputError, match=r"is 32x16, but .* takes 8x4; --resize"):
        read(path, spec, scale=1)
    np.testing.assert_allclose(
        read(path, spec, resize=True, scale=1)[0, 0, [0, -1], 0], [0, 200], atol=3
    )


def test_sixteen_bits_are_kept(tmp_path):
    Image.fromarray(depths := PIXELS[..., 0].astype(np.uint16) * 200).save(tmp_path / "x.png")
    assert (read(tmp_path / "x.png", TensorSpec("x", "float32", (4, 6)), scale=1) == depths).all()


def test_a_folder_with_its_labels_beside_the_samples(tmp_path):
    for name, row in (("b.bin", ROWS[1]), ("a.bin", ROWS[0]), ("._a.bin", ROWS[0, :1])):
        row.tofile(tmp_path / name)
    written(tmp_path / "y_labels.csv", "a.bin,12,3\n")
    with pytest.warns(UserWarning, match="left out, such as y_labels.csv"):
        files = Inputs(tmp_path, Conversion())
    np.testing.assert_array_equal(list(files.batch([REAL])), ROWS[:, None, None])
    assert files.sample_names == ["a.bin", "b.bin"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", "tench, Tinca\ncafé\n7\n"),
        ("l.txt", "\ufefftench, Tinca \r\ncafé\r\n7\r\n\r\n"),
        ("l.txt", '"tench, Tinca"\r\ncafé\r\n7\r\n'.encode("utf-16")),
        ("l.csv", '"tench, Tinca"\r\ncafé\r\n7\r\n'.encode("cp1252")),
        ("l.csv", "tench, Tinca;\ncafé;\n7;\n;\n"),
    ],
)
def test_labels_as_they_are_saved(tmp_path, name, data):
    assert read_labels(written(tmp_path / name, data)) == ["tench, Tinca", "café", "7"]


def test_labels_with_another_column(tmp_path):
    with pytest.raises(InputError, match="line 1 has 2 columns"):
        read_labels(written(tmp_path / "l.csv", "0,cat\n1,dog\n"))
