"""The formats of files of rows, by their endings, and what to say of those that are not read."""

from collections.abc import Sequence
from pathlib import Path

from fedmeadow.common.errors import InputError
from fedmeadow.common.notices import Notices
from fedmeadow.common.text import some

CSV = (".csv", ".tsv")
JSON_LINES = (".jsonl", ".ndjson")
JSON = ".json"
ARFF = ".arff"
PARQUET = ".parquet"
EXCEL = (".xlsx", ".xlsm")
STATISTICS = (".sav", ".zsav", ".dta", ".sas7bdat", ".xpt")  # of SPSS, Stata and SAS
PACKED = (".gz", ".bz2", ".xz", ".zip")
TRAIN_ENDINGS = (".train", ".trn", ".tra")
TEST_ENDINGS = (".test", ".tst", ".tes")
PLAIN = (".data", ".dat", ".tab", *TRAIN_ENDINGS, *TEST_ENDINGS)  # as UCI publishes tables
VAGUE = (".txt", JSON, "")  # these may as well be a read-me or settings
TEXT_FORMATS = (*CSV, *JSON_LINES, ARFF, *PLAIN, *VAGUE)

_ADVICE = {
    (".rds", ".rdata", ".rda"): "is a file of R. Export its table there, with "
    'write.csv(table, "table.csv", row.names = FALSE).',
    (".xls", ".xlsb", ".ods", ".numbers"): "is a spreadsheet. Save it as .xlsx or CSV.",
    (".pkl", ".pickle"): "is a pickle, which could run code. Save its table as Parquet or CSV.",
    (".tar", ".tgz", ".7z", ".rar", ".z"): "is an archive. Unpack it.",
}
_WHAT_IS_READ = (
    "Tables and texts are read from CSV and other delimited text, Excel, Parquet, JSON, JSON "
    "Lines, ARFF, SPSS, Stata and SAS files. Images are read from class folders, a manifest, "
    "Parquet, IDX or one .npz file."
)


def unpacked_name(file: Path) -> Path:
    """Return the path without an ending such as .gz."""
    return file.with_suffix("") if file.suffix.lower() in PACKED else file


def ending(file: Path) -> str:
    """Return the ending that gives a file's format, which for rows.csv.gz is .csv."""
    return unpacked_name(file).suffix.lower()


def has_rows_ending(file: Path) -> bool:
    """Say whether a file's name is that of a format of rows. Only text may be packed."""
    is_binary = file.suffix.lower() in (PARQUET, *EXCEL, *STATISTICS)
    return is_binary or ending(file) in TEXT_FORMATS


def nothing_to_read(root: Path, files: Sequence[Path], wanted: str) -> InputError:
    """Return the refusal of a file, or of a folder with these `files`, that holds no `wanted`."""
    advice = next(filter(None, map(_advice, files)), "")
    if root.is_file():
        return InputError(advice or f"{root} holds no {wanted}. {_WHAT_IS_READ}")
    if not files:
        return InputError(f"{root} holds no files.")
    held = _names(root, files)
    return InputError(f"{root} holds no {wanted}. It has: {held}. {advice or _WHAT_IS_READ}")


def note_not_read(root: Path, files: Sequence[Path], notices: Notices) -> None:
    """Name, in one line, the files of a source's folder that are passed over."""
    if files:
        notices.note(f"Not read in {root}: {_names(root, files)}.")


def _advice(file: Path) -> str:
    for endings, advice in _ADVICE.items():
        if ending(file) in endings:
            return f"{file} {advice}"
    is_archive = file.suffix.lower() in PACKED
    return f"{file} is an archive. Unpack it." if is_archive else ""


def _names(root: Path, files: Sequence[Path]) -> str:
    """Return a few of the names, and first those that are likeliest to hold data."""
    ordered = sorted(files, key=lambda file: not has_rows_ending(file) or ending(file) in VAGUE)
    return some(str(file.relative_to(root)) for file in ordered)
