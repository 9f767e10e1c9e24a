"""Runs an extraction: submits pending samples to a pool, and commits the results."""

import errno
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tqdm import tqdm

from gradsmith.errors import GradsmithError
from gradsmith.extract.analysis.subgraphs import FUSIBLE, SUBGRAPH_KINDS, mine_subgraphs
from gradsmith.extract.driver import process_pool
from gradsmith.extract.driver.cluster import POLL_INTERVAL, ClusterError, open_dask_pool
from gradsmith.extract.driver.report import (
    MODELS_SECTION,
    REPORT_FILE,
    ExtractionReport,
    ReportEntry,
    check_report_replaceable,
)
from gradsmith.extract.driver.store import (
    LAYOUTS,
    METADATA_DIRECTORY,
    Record,
    SampleError,
    Store,
    get_output_directories,
    open_store,
)
from gradsmith.extract.format.discovery import (
    EXPORTED_PROGRAM_SUFFIX,
    Source,
    find_sources,
    parse_function_location,
)
from gradsmith.extract.format.jobs import (
    CRASHED,
    EXTRACTED,
    FAILED,
    ORIGINAL,
    SUCCESSFUL_OUTCOMES,
    ExtractionOptions,
    Job,
    JobResult,
)
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import (
    SampleFiles,
    compute_digest,
    read_sample_files,
)

DEFAULT_SUBGRAPH_SIZES = (4, 64)
DEFAULT_TIME_LIMIT = 600.0
_MAX_TIME_LIMIT = 1e6
#: Errors caused by the path of one sample. They do not end the run.
_PER_SAMPLE_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ)


def extract(
    sources: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layout: str = "modes",
    subgraphs: Sequence[str] = (),
    subgraph_sizes: tuple[int, int] = DEFAULT_SUBGRAPH_SIZES,
    verify: bool = False,
    training: bool = False,
    primitives: bool = False,
    strict: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    redo: bool = False,
) -> ExtractionReport:
    """Write the training graphs of `sources` to the directory `output`.

    The keyword arguments are the options of `gradsmith extract`. With `jobs=0`, samples
    run in this process. A sample that fails is listed in the returned report. Invalid
    arguments, a full disk and a cluster failure raise `GradsmithError`.
    """
    subgraph_kinds = (
        [subgraphs] if isinstance(subgraphs, str) else list(dict.fromkeys(subgraphs))
    )
    _check_options(layout, subgraph_kinds, subgraph_sizes, jobs, time_limit)
    source_arguments = [sources] if isinstance(sources, str | os.PathLike) else sources
    discovered_sources = find_sources(
        [os.fspath(source) for source in source_arguments],
        Path(output),
        use_flat_names=layout == "suffix",
    )
    options = ExtractionOptions(training, primitives, strict, verify)
    check_report_replaceable(Path(output, REPORT_FILE))
    with (
        _open_pool(jobs, scheduler, min(time_limit, _MAX_TIME_LIMIT)) as pool,
        open_store(Path(output)) as store,
    ):
        runner = _Runner(store, pool, layout, options, redo, bool(subgraph_kinds))
        runner.run_tasks(
            "",
            [
                _Task(source, partial(_read_source, source))
                for source in discovered_sources
            ],
        )
        if subgraph_kinds:
            runner.extract_subgraphs(subgraph_kinds, subgraph_sizes)
        store.write_atomically(store.root / REPORT_FILE, runner.report.to_json())
    return runner.report


def _check_options(
    layout: str,
    subgraph_kinds: list[str],
    subgraph_sizes: tuple[int, int],
    jobs: int,
    time_limit: float,
) -> None:
    for values, valid_choices in (
        ([layout], LAYOUTS),
        (subgraph_kinds, SUBGRAPH_KINDS),
    ):
        if invalid_values := [name for name in values if name not in valid_choices]:
            raise GradsmithError(
                f"`{invalid_values[0]}` is not one of: {', '.join(valid_choices)}"
            )
    if not 1 <= subgraph_sizes[0] <= subgraph_sizes[1]:
        raise GradsmithError(
            "subgraph_sizes must satisfy 1 <= minimum <= maximum, "
            f"got ({subgraph_sizes[0]}, {subgraph_sizes[1]})"
        )
    if jobs < 0:
        raise GradsmithError(f"jobs must be non-negative, got {jobs}")
    if math.isnan(time_limit) or time_limit <= 0:
        raise GradsmithError(f"time_limit must be positive, got {time_limit:g}")


def _open_pool(
    jobs: int, scheduler: str | None, timeout_seconds: float
) -> AbstractContextManager[process_pool.WorkerPool]:
    if scheduler is not None:
        return open_dask_pool(scheduler, timeout_seconds)
    return (
        process_pool.open_local_pool(jobs, timeout_seconds)
        if jobs
        else process_pool.open_inline_pool()
    )


class _Task(NamedTuple):
    source: Source
    #: Returns a directory's files, a file's digest, or None if it cannot be resumed.
    read_content: Callable[[], SampleFiles | str | None]


def _read_source(source: Source) -> SampleFiles | str | None:
    path = Path(source.location)
    if parse_function_location(source.location):
        return None  # A function's result can change without a change to its file.
    if not path.exists():
        raise SampleError(f"{path} does not exist")
    if path.is_dir():
        return read_sample_files(path)
    if path.suffix != EXPORTED_PROGRAM_SUFFIX:
        raise SampleError(
            f"{path} is neither a sample directory nor a {EXPORTED_PROGRAM_SUFFIX} file"
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class _Runner:
    store: Store
    pool: process_pool.WorkerPool
    layout: str
    options: ExtractionOptions
    redo: bool
    keep_traces: bool
    report: ExtractionReport = field(init=False)

    def __post_init__(self) -> None:
        self.report = ExtractionReport({"layout": self.layout, **asdict(self.options)})
        #: The options that determine the output files. A record stores them as "shape".
        self.output_options = [
            self.layout,
            self.options.training,
            self.options.primitives,
        ]

    def extract_subgraphs(
        self, subgraph_kinds: list[str], subgraph_sizes: tuple[int, int]
    ) -> None:
        """Mine and extract the subgraphs of the samples of this and previous runs."""
        store = self.store
        names = sorted(
            record["name"]
            for record in store.iter_records("")
            if record.get("shape") == self.output_options and store.has_trace(record)
        )

        def load_program(name: str) -> Program:
            return Program.from_json(store.get_trace_path(name).read_bytes())

        for kind, subgraphs in mine_subgraphs(
            names, load_program, subgraph_kinds, subgraph_sizes
        ).items():
            current_names = {subgraph.name for subgraph in subgraphs}
            for record in store.iter_records(kind):
                is_replaceable = (
                    self.redo
                    or record.get("shape", self.output_options) == self.output_options
                )
                if record["name"] not in current_names and is_replaceable:
                    store.remove(record)
            tasks = [
                _Task(
                    Source(subgraph.name, f"{kind}/{subgraph.name}"),
                    subgraph.render_files,
                )
                for subgraph in subgraphs
            ]
            self.run_tasks(kind, tasks)

    def run_tasks(self, section: str, tasks: list[_Task]) -> None:
        """Run the `tasks` that cannot be resumed, and add `section` to the report."""
        entries: list[ReportEntry] = []
        failure_counter = itertools.count(1)
        running_jobs: dict[Future[JobResult], tuple[Record, Job]] = {}
        with tqdm(
            total=len(tasks),
            desc=section or MODELS_SECTION,
            unit="sample",
            disable=None,
            leave=False,
        ) as progress_bar:

            def record_entry(entry: ReportEntry) -> None:
                entries.append(entry)
                if entry["outcome"] not in SUCCESSFUL_OUTCOMES:
                    progress_bar.set_postfix(
                        failures=next(failure_counter), refresh=False
                    )
                progress_bar.update()

            def collect_results(wait_for_all: bool) -> None:
                # `get_size` also raises if the cluster has failed.
                while running_jobs and (
                    len(running_jobs) > 2 * self.pool.get_size() or wait_for_all
                ):
                    for future in wait(
                        running_jobs, POLL_INTERVAL, FIRST_COMPLETED
                    ).done:
                        record_entry(
                            self._commit_result(
                                *running_jobs.pop(future), _get_job_result(future)
                            )
                        )

            for record, job in self._iter_pending_jobs(section, tasks, record_entry):
                running_jobs[self.pool.submit(job)] = record, job
                collect_results(wait_for_all=False)
            collect_results(wait_for_all=True)
        self.report.add(section or MODELS_SECTION, entries)

    def _iter_pending_jobs(
        self,
        section: str,
        tasks: list[_Task],
        record_entry: Callable[[ReportEntry], None],
    ) -> Iterator[tuple[Record, Job]]:
        """Yield the jobs to run. Pass resumed and invalid tasks to `record_entry`."""
        reservations = _DirectoryReservations(
            () if section else (METADATA_DIRECTORY, REPORT_FILE, *SUBGRAPH_KINDS)
        )
        for (name, location), read_content in tasks:
            record: Record = {"section": section, "name": name, "source": location}
            try:
                reservations.reserve(
                    get_output_directories(self.layout, section, name).values()
                )
                content = read_content()
                record |= {
                    "fingerprint": _compute_fingerprint(content),
                    "shape": self.output_options,
                }
                previous_entry = self._find_resumable_entry(record)
            except (SampleError, OSError) as error:
                record_entry(_make_entry(record, JobResult(FAILED, str(error))))
                continue
            if previous_entry is not None:
                self.report.resumed += 1
                record_entry(previous_entry | {"source": location})
                continue
            files = content if isinstance(content, dict) else None
            returns_trace = not section and (
                self.keep_traces or self.store.get_trace_path(name).exists()
            )
            yield record, Job(
                location, files, self.options, returns_trace, section == FUSIBLE
            )

    def _find_resumable_entry(self, record: Record) -> ReportEntry | None:
        """Return the entry of a previous run if its output is up to date, or else None.

        Raise `SampleError` if running the sample would replace different output without
        `redo`.
        """
        previous_record = self.store.read_record(record["section"], record["name"])
        if previous_record is None or self.redo or "shape" not in previous_record:
            return None
        has_same_content = (
            record["fingerprint"]
            and previous_record["fingerprint"] == record["fingerprint"]
        )
        if previous_record["owned"] and previous_record["shape"] != self.output_options:
            raise SampleError(
                "already written with another layout, --training or --primitives; "
                "use another output directory, or --redo to replace it"
            )
        if (
            previous_record["owned"]
            and previous_record["source"] != record["source"]
            and not has_same_content
        ):
            raise SampleError(
                f"this name is already used by {previous_record['source']}; "
                "use another output directory, or --redo to replace it"
            )
        entry: ReportEntry = previous_record["entry"]
        needs_trace = self.keep_traces and not record["section"]
        satisfies_options = (
            (entry.get("verified", True) or not self.options.verify)
            and not (entry.get("fallbacks") and self.options.strict)
            and (not needs_trace or self.store.has_trace(previous_record))
        )
        is_up_to_date = (
            has_same_content and previous_record["shape"] == self.output_options
        )
        return (
            entry
            if is_up_to_date
            and satisfies_options
            and self.store.is_complete(previous_record)
            else None
        )

    def _commit_result(
        self, record: Record, job: Job, result: JobResult
    ) -> ReportEntry:
        """Write the files of a successful `result`, and return its report entry."""
        entry = _make_entry(record, result)
        if result.outcome not in SUCCESSFUL_OUTCOMES:
            return entry
        files_by_directory = {}
        if result.outcome == EXTRACTED:
            entry["folders"] = get_output_directories(
                self.layout, record["section"], record["name"]
            )
            files_by_role = {ORIGINAL: job.files or {}} | result.files_by_role
            files_by_directory = {
                entry["folders"][role]: files for role, files in files_by_role.items()
            }
        try:
            self.store.commit(
                record | {"entry": entry}, files_by_directory, result.trace
            )
        except (SampleError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _PER_SAMPLE_ERRNOS:
                raise
            return _make_entry(record, JobResult(FAILED, str(error)))
        return entry


class _DirectoryReservations:
    """Assigns output directories in submission order, which is deterministic."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.directories = set(reserved)
        self.parents: set[str] = set()

    def reserve(self, directories: Iterable[str]) -> None:
        """Reserve `directories`.

        Raise `SampleError` if one overlaps a reserved directory.
        """
        requested = set(directories)
        parents = {
            str(parent)
            for directory in requested
            for parent in PurePosixPath(directory).parents
        }
        if (
            conflicts := (requested | parents) & self.directories
            or requested & self.parents
        ):
            raise SampleError(
                f"output directory {min(conflicts)} conflicts with a reserved directory "
                "or with the directory of another sample"
            )
        self.directories |= requested
        self.parents |= parents


def _compute_fingerprint(content: SampleFiles | str | None) -> str | None:
    if not isinstance(content, dict):
        return content
    return compute_digest(
        ascii(
            [(name, compute_digest(content[name])) for name in sorted(content)]
        ).encode()
    )


def _get_job_result(future: Future[JobResult]) -> JobResult:
    try:
        return future.result()
    except CancelledError:
        raise ClusterError(
            "lost the scheduler, or it cancelled the running jobs"
        ) from None
    except Exception as error:
        # Dask raises KilledWorker if a job kills several workers.
        return JobResult(CRASHED, f"{type(error).__name__}: {error}")


def _make_entry(record: Record, result: JobResult) -> ReportEntry:
    entry = {
        "name": record["name"],
        "source": record["source"],
        "outcome": result.outcome,
    }
    return (
        entry
        | ({"message": result.message} if result.message else {})
        | result.report_fields
    )
