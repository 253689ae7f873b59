"""`fishray query`: SQL over a results directory."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from fishray.analysis.selection import select_deployments
from fishray.errors import FishrayError, UsageError
from fishray.formats.tabular.writers import iter_csv_chunks, iter_json_chunks
from fishray.pipeline.open_results import open_results
from fishray.results.database import connect_database, find_referenced_tables, list_stored_tables
from fishray.results.inventory import ALL_TABLES
from fishray.results.run_records import validate_outside_tables
from fishray.results.store import Results
from fishray.storage.files import stage_file, write_chunks
from fishray.storage.location import Location, PathLike

Parameters = Sequence[Any] | Mapping[str, Any] | None
TEXT_FORMATS = {"csv": iter_csv_chunks, "json": iter_json_chunks}
_BATCH_ROW_COUNT = 2**16


def open_database(
    results: PathLike, *, deployments: Iterable[str] = (), sites: Iterable[str] = (), dates: Iterable[str] = ()
) -> duckdb.DuckDBPyConnection:
    """Return a DuckDB connection with a view of each table: `fishray.open(RESULTS).sql("FROM counts").df()`.

    Args:
        results: Results directory, local or on S3.
        deployments: If given, views contain only these deployments, and no other deployment's files are opened.
        sites, dates: Likewise select deployments by the sheet's site, and by "DAY" or an inclusive range "FROM..TO"
            in the form YYYY-MM-DD. A deployment must meet each of the three arguments that is given.

    Raises:
        FishrayError: `results` is not a results directory, or no deployment matches.
    """
    store = open_results(results, ALL_TABLES)
    return connect_database(store, select_deployments(store, deployments, sites, dates))


def run_query(
    results: PathLike,
    sql: str,
    parameters: Parameters = None,
    *,
    deployments: Iterable[str] = (),
    sites: Iterable[str] = (),
    dates: Iterable[str] = (),
) -> pa.Table:
    """Run `sql` on the views of `fishray.open`, which explains the filters, and return an Arrow table.

    Args:
        parameters: Values for the `?` or `$name` placeholders in `sql`.

    Raises:
        UsageError: `sql` is invalid, or a deployment does not exist.
        FishrayError: Execution fails, or a file cannot be read.
    """
    with stream_query(results, sql, parameters, deployments=deployments, sites=sites, dates=dates) as batches:
        return batches.read_all()


@contextlib.contextmanager
def stream_query(
    results: PathLike,
    sql: str,
    parameters: Parameters = None,
    *,
    deployments: Iterable[str] = (),
    sites: Iterable[str] = (),
    dates: Iterable[str] = (),
) -> Iterator[pa.RecordBatchReader]:
    """Like `run_query`, but yield a batch reader, so that the result need not fit in memory."""
    views = find_referenced_tables(sql)
    store = open_results(results, list_stored_tables(views))
    with connect_database(store, select_deployments(store, deployments, sites, dates), views) as database:
        database.execute("SET python_enable_replacements = false")  # do not resolve Python variables as tables
        try:
            yield _to_batch_reader(database.sql(sql, params=parameters))
        except duckdb.ProgrammingError as error:
            raise UsageError(str(error)) from None
        except BrokenPipeError:  # a consumer such as `head` closed the pipe
            raise
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise FishrayError(str(error)) from None


def write_query_result(results: PathLike, batches: pa.RecordBatchReader, out: Location, file_format: str) -> None:
    validate_outside_tables(Results(results), out)
    if file_format in TEXT_FORMATS:
        write_chunks(out, TEXT_FORMATS[file_format](batches))
        return
    with (
        stage_file(out) as temporary_file,
        pq.ParquetWriter(temporary_file, batches.schema, compression="zstd") as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)


def _to_batch_reader(relation: duckdb.DuckDBPyRelation | None) -> pa.RecordBatchReader:
    if relation is None:  # a statement such as COPY
        return pa.table({}).to_reader()
    if len(set(relation.columns)) < len(relation.columns):
        relation = relation.select("*")  # adds suffixes to duplicate column names, which would collide in JSON
    return relation.to_arrow_reader(_BATCH_ROW_COUNT)
