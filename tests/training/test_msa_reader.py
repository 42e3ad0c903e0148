import gzip

import pytest
import torch

pytest.importorskip("Bio")
pytest.importorskip("lightning")

from fa_modules.training.errors import InputError
from fa_modules.training.msa import alignments, read_alignments

EXPECTED = ["MKTAYIAK", "MK-AYLAR", "--TXYIA-"]
A3M = ">query\nMKTAYIAK\n>second a hit\nMK-AwwYLAR\n>third\n--TByYIA-\n"
FASTA = ">query\nMKTA--YIAK\n>second a hit\nMK-AWWYLAR\n>third\n--TBY-YIA-\n"
STOCKHOLM = (
    "# STOCKHOLM 1.0\n#=GS second DE a hit\n\n"
    "query  MKTA..\nsecond MK-Aww\n#=GR second PP 99.999\nthird  --TBy.\n\n"
    "query  YIAK\nsecond YLAR\n#=GR second PP 9999\nthird  YIA-\n//\n"
)
FILES = {"hits.a3m": A3M, "hits.fasta": FASTA, "hits.sto": STOCKHOLM}


def letters(tokens):
    return ["".join("ARNDCQEGHILKMFPSTWYVX-"[token] for token in row) for row in tokens]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [letters(tokens) for tokens in read_alignments(folder / name)]


CHANGES = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "stray spaces": lambda text: " " + text.replace("\n", " \t\n "),
    "tabs": lambda text: text.replace("  ", "\t"),
    "no last newline": str.rstrip,
    "dot gaps": lambda text: text.replace("-", "."),
    "underscore gaps": lambda text: text.replace("-", "_"),
    "colabfold": lambda text: f"#8\t1\n{text}\0",
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.replace("a hit", "caf\xe9 \x85").encode("latin-1"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("change", CHANGES)
def test_files_as_people_have_them(name, change, tmp_path):
    assert read(tmp_path, name, CHANGES[change](FILES[name])) == [EXPECTED]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wrapped.a3m", A3M.replace("Y", "\nY")),
        ("wrapped.fa", FASTA.replace("YI", "\nY I")),
        ("padded.a2m", ">query\nMKTA..YIAK\n>second\nMK-AwwYLAR\n>third\n--TBy.YIA-\n"),
        ("padded.afa", ">query\nMKTA..YIAK\n>second\nMK-AwwYLAR\n>third\n--TBy.YIA-\n"),
        ("misnamed.fasta", A3M),
        ("misnamed.a3m", STOCKHOLM),
        ("lower.fasta", FASTA.lower()),
        ("lower.a3m", FASTA.lower()),
        ("hhsuite.a3m", ">ss_pred PSIPRED\nCCHHHHCC\n>ss_conf\n98765678\n" + A3M),
        ("query_insertion.afa", ">query\nMKTAg.YIAK\n>second\nMK-AwwYLAR\n>third\n--TB..YIA-\n"),
        ("soft_masked.fasta", ">query\nMKta--YIAK\n>second\nMK-aWWYLAR\n>third\n--tbY-YIA-\n"),
        ("query_insertion.sto", STOCKHOLM.replace("MKTA..", "MKTAg.")),
    ],
)
def test_dialects(name, text, tmp_path):
    assert read(tmp_path, name, text) == [EXPECTED]


HMMSEARCH = (
    "# STOCKHOLM 1.0\n\nthird --TBy.\nfull MKTA..\nsecond MK-Aww\n#=GC RF xxxx..\n\n"
    "third YIA-\nfull YIAK\nsecond YLAR\n#=GC PP_cons 9999\n#=GC  RF\txxxx\n//\n"
)


@pytest.mark.parametrize(
    ("name", "text"),
    [("hits.sto", HMMSEARCH), ("hits.a2m", ">third\n--TByYIA-\n>full\nMKTAYIAK\n>second\nMK-AwwYLAR\n")],
)
def test_a_search_without_a_query_row_keeps_the_models_columns(name, text, tmp_path):
    assert read(tmp_path, name, text) == [[EXPECTED[2], *EXPECTED[:2]]]


def test_dna_is_named_and_read_only_on_request(tmp_path):
    with pytest.raises(InputError, match=r"genes.fa: looks like DNA or RNA.*data.alphabet=protein"):
        read(tmp_path, "genes.fa", ">a\nACGTacgtN\n>b\nACG-ACGTT\n")
    (example,) = alignments(root=str(tmp_path), max_sequences=2, max_residues=9, alphabet="protein")
    assert letters(example) == ["ACGTACGTN", "ACG-ACGTT"]


@pytest.mark.parametrize(("name", "text"), [("two.sto", 2 * STOCKHOLM), ("two.a3m", 2 * f"{A3M}\0")])
def test_several_alignments_in_one_file(name, text, tmp_path):
    assert read(tmp_path, name, text) == [EXPECTED, EXPECTED]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.a3m", A3M.replace("YLAR", "YLA"), "sequence 2, 'second': expected 8 aligned columns .* got 7"),
        ("short.fasta", FASTA.replace("YLAR", "YLA"), "sequence 2, 'second': expected 10 aligned columns .* got 9"),
        ("short.sto", STOCKHOLM.replace("YLAR", "YLA"), "sequence 2, 'second': expected 10 aligned columns .* got 9"),
        ("gaps.sto", STOCKHOLM.replace("Aww", "Aw"), "sequence 2, 'second': expected 10 aligned columns .* got 9"),
        ("query.a3m", A3M.replace("MKTA", "MK"), "sequence 1, 'query': expected 8 aligned columns .* got 6"),
        ("hidden.a3m", ">a\nMKTA\n>b\nMKtA\n", "sequence 2, 'b': expected 4 aligned columns .* got 3"),
        ("headless.a3m", A3M.removeprefix(">query\n"), "expected '>' and a name.* got 'MKTAYIAK'"),
        ("digits.a3m", A3M.replace("YLAR", "YL4R"), "sequence 2, 'second': expected letters and gaps, got '4'"),
        ("reference.sto", HMMSEARCH.replace("xxxx..", "xxxx."), "expected 10 columns in #=GC RF, got 9"),
        ("cut.sto", STOCKHOLM[:-15], "expected '//' at the end"),
        ("cut.a3m.gz", gzip.compress(A3M.encode(), mtime=0)[:-9], "Compressed file ended"),
        ("empty.a3m", "#8\t1\n\0", "expected an alignment, got no sequence"),
        ("gaps.fasta", ">a\n--\n>b\nMK\n", "expected residues in the first sequence"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and " " not in value else "",
)
def test_bad_files(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}: {message}"):
        read(tmp_path, name, content)


def test_a_folder_becomes_padded_batches(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "HITS.A3M.GZ").write_bytes(gzip.compress(A3M.encode()))
    (tmp_path / "one.fa").write_text(">only\nWWC\n")
    for ignored in ("notes.txt", "._one.fa"):
        (tmp_path / ignored).write_text("no alignment")

    data = alignments(root=str(tmp_path), max_sequences=3, max_residues=4)
    batch = data.collate(list(data))

    assert [sorted(letters(example)) for example in data] == [
        sorted(row[:4] for row in EXPECTED),
        sorted(row[4:] for row in EXPECTED),
        ["WWC"],
    ]
    assert letters(batch["tokens"][:, 0]) == ["MKTA", "YIAK", "WWC-"]
    assert batch["mask"][:2].all() and batch["mask"][2].tolist() == [[1, 1, 1, 0], [0] * 4, [0] * 4]
    assert data.frequencies[0] == torch.tensor((5 + 1) / (22 + 20))  # alanine, with one added to each count


def test_a_deep_alignment_gives_its_query_and_other_rows_by_turns(tmp_path):
    (tmp_path / "hits.a3m").write_text(A3M)
    data = alignments(root=str(tmp_path / "hits.a3m"), max_sequences=2, max_residues=8)
    torch.manual_seed(0)
    assert {tuple(letters(data[0])) for _ in range(20)} == {(EXPECTED[0], row) for row in EXPECTED[1:]}


def test_bad_folders(tmp_path):
    for root, message in [(tmp_path / "absent", "a folder of alignments"), (tmp_path, r"a folder with \.a3m")]:
        with pytest.raises(InputError, match=f"data.root: expected {message}"):
            alignments(root=str(root), max_sequences=2, max_residues=8)
    for name in ("a.a3m", "b.sto"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"(?s)a\.a3m: expected.*b\.sto: expected"):
        alignments(root=str(tmp_path), max_sequences=2, max_residues=8)


def test_a_link_back_up_the_tree_repeats_no_alignment(tmp_path):
    (tmp_path / "one.a3m").write_text(">query\nMKT\n")
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(alignments(root=str(tmp_path), max_sequences=4, max_residues=8)) == 1
