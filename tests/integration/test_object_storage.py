"""Inputs, outputs and mirrored checkpoints, on a real S3 server."""

import gzip
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from shardvec import Scorer
from shardvec.sharding.checkpoint.manifest import DamagedCheckpointError
from shardvec.sharding.checkpoint.mirror import Mirror
from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.sharding.errors import UserError
from shardvec.sharding.io.s3_path import S3Path
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.rollback import roll_back
from shardvec.trainer.runs.run_directory import RunDirectory
from tests import stage_program
from tests.daily_logs import CLICKS, write_days
from tests.integration.s3_server import (
    ACCESS_KEY_ID,
    MINIO_PATH,
    SECRET_ACCESS_KEY,
    start_s3_server,
)
from tests.processes import get_newest_step, start_process
from tests.small_limits import use_small_limits
from tests.support import (
    SHARDVEC,
    assert_same_state,
    predict_on_file,
    read_stored_state,
    read_summary,
    wait_until,
)

pytestmark = pytest.mark.skipif(not MINIO_PATH, reason="needs minio, which `make test` installs")

OBJECTS_PER_LISTING_PAGE = 1000
RESTORED_MIRROR_URL = "s3://bucket/runs/restored"
STOP_STEP = 200
INTERRUPTED_MIRROR_URL = "s3://bucket/runs/interrupted"
FINAL_STEP = 750  # 3 epochs of 12,000 rows, in batches of 48.


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


# Inputs


def prepare_data(kind, run_dir, *overrides):
    """Return the summary of the prepared data."""
    return load_model(kind, [*overrides, f"run_dir={run_dir}"]).load_or_prepare_data().summary


@pytest.fixture(scope="module")
def input_prefix(server, click_log):
    """The URL of a prefix that holds the click log as CSV, partitioned gzip and Parquet."""
    server.put_object("in/log.csv", click_log.read_bytes())
    server.put_object("in/zipped/day=1/log.csv.gz", gzip.compress(click_log.read_bytes()))
    server.put_object("in/zipped/_SUCCESS", b"done")
    table = pyarrow.csv.read_csv(click_log)
    pq.write_table(table, "bucket/in/log.parquet", row_group_size=999, filesystem=server.filesystem)
    return "s3://bucket/in"


@pytest.fixture(scope="module")
def local_file_digests(click_overrides, tmp_path_factory):
    return prepare_data("dcnv2", tmp_path_factory.mktemp("local"), *click_overrides).digests


@pytest.mark.parametrize("pattern", ["log.csv", "zipped", "z*/**/*.gz", "log.parquet"])
def test_objects_give_the_same_data_as_a_local_file(
    input_prefix, local_file_digests, click_overrides, tmp_path, pattern
):
    overrides = [*click_overrides, f"data.train={input_prefix}/{pattern}"]

    with use_small_limits():
        summary = prepare_data("dcnv2", tmp_path, *overrides)

    assert summary.digests == local_file_digests


def test_error_for_a_missing_object_suggests_a_similar_key(input_prefix, click_overrides, tmp_path):
    with pytest.raises(UserError, match=r"s3://bucket/in/lag.csv does not exist.*'log.csv'"):
        prepare_data("dcnv2", tmp_path, *click_overrides, f"data.train={input_prefix}/lag.csv")


def test_every_page_of_a_listing_is_read(server, tmp_path):
    object_count = OBJECTS_PER_LISTING_PAGE + 3
    for index in range(object_count):
        server.put_object(f"many/{index:04}.txt", f"common w{index}\n".encode())

    summary = prepare_data("sgns", tmp_path, "data.train=s3://bucket/many", "data.min_count=1")

    assert summary.examples == {"train": 2 * object_count}


@pytest.mark.parametrize(
    "url",
    [
        f"s3://{ACCESS_KEY_ID}:{SECRET_ACCESS_KEY}@bucket/a",
        f"s3://bucket/a?secret_key={SECRET_ACCESS_KEY}",
    ],
    ids=["user_info", "query_string"],
)
def test_url_with_credentials_is_rejected_without_printing_them(url):
    with pytest.raises(UserError, match="Credentials go in") as error:
        load_model("sgns", [f"data.train={url}", "run_dir=unused"])

    assert SECRET_ACCESS_KEY not in str(error.value)


# Restoring a deleted run from its mirror


@pytest.fixture(scope="module")
def validated_overrides(click_overrides):
    return [
        *click_overrides,
        "data.split.valid=0.2",
        "train.epochs=3",
        "train.validations_per_epoch=3",
    ]


@pytest.fixture(scope="module")
def unmirrored_run(train_model, validated_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("unmirrored"), *validated_overrides)


@pytest.fixture(scope="module")
def restored_run(train_model, validated_overrides, tmp_path_factory):
    """A mirrored run whose directory was deleted at `STOP_STEP`, and which then finished."""
    run_dir = tmp_path_factory.mktemp("restored")
    overrides = [*validated_overrides, f"checkpoint.mirror={RESTORED_MIRROR_URL}"]
    train_model("dcnv2", run_dir, *overrides, f"train.stop_at_step={STOP_STEP}")
    shutil.rmtree(run_dir)
    return train_model("dcnv2", run_dir, *overrides)


@pytest.fixture(scope="module")
def run_started_from_mirror(restored_run, train_model, click_overrides, tmp_path_factory):
    overrides = [*click_overrides, f"warm_start.source={RESTORED_MIRROR_URL}"]
    return train_model("dcnv2", tmp_path_factory.mktemp("from_mirror"), *overrides)


def test_deleted_run_resumes_from_the_mirrored_step(restored_run):
    assert RunDirectory(restored_run).read_metrics()[0]["step"] > STOP_STEP


def test_restored_run_equals_an_uninterrupted_run(restored_run, unmirrored_run):
    assert_same_state(read_stored_state(restored_run), read_stored_state(unmirrored_run))


def test_mirror_has_the_same_steps_as_the_run_directory(restored_run):
    mirror = Mirror(S3Path(RESTORED_MIRROR_URL))

    assert mirror.list_steps() == RunDirectory(restored_run).checkpoints.list_steps()


@pytest.mark.usefixtures("restored_run")
def test_mirror_of_another_run_is_rejected(train_model, unmirrored_run, validated_overrides):
    overrides = [*validated_overrides, f"checkpoint.mirror={RESTORED_MIRROR_URL}"]

    with pytest.raises(UserError, match="mirror of another run"):
        train_model("dcnv2", unmirrored_run, *overrides)


def test_warm_start_from_a_mirror_equals_one_from_the_run_directory(
    run_started_from_mirror, restored_run, train_model, click_overrides, tmp_path
):
    train_model("dcnv2", tmp_path, *click_overrides, f"warm_start.source={restored_run}")

    assert_same_state(read_stored_state(run_started_from_mirror), read_stored_state(tmp_path))


# Outputs


@pytest.fixture(scope="module")
def downloaded_outputs(server, world, restored_run, click_log, tmp_path_factory):
    """A local copy of the predictions and exports that were written to s3://bucket/out."""
    predict_on_file(world, restored_run, click_log, Path("s3://bucket/out/scores.parquet"))
    stage_program.export_serving(world, restored_run, "s3://bucket/out/serving")
    stage_program.export_table(world, restored_run, "s3://bucket/out/items.txt", "item")
    stage_program.export_table(
        world, restored_run, "s3://bucket/out/items.npy", "item", quantize="int8"
    )

    directory = tmp_path_factory.mktemp("outputs")
    fs.copy_files("bucket/out", str(directory), source_filesystem=server.filesystem)
    return directory


@pytest.fixture(scope="module")
def run_started_from_vectors(downloaded_outputs, train_model, click_overrides, tmp_path_factory):
    overrides = [
        *click_overrides,
        "warm_start.source=s3://bucket/out/items.txt",
        "warm_start.table=item",
        "train.stop_at_step=1",
    ]
    return train_model("dcnv2", tmp_path_factory.mktemp("from_vectors"), *overrides)


def test_uploaded_predictions_equal_local_predictions(
    downloaded_outputs, world, restored_run, click_log
):
    predictions = pq.read_table(downloaded_outputs / "scores.parquet").to_pydict()

    assert predictions == predict_on_file(world, restored_run, click_log)


def test_uploaded_serving_export_reproduces_the_predictions(downloaded_outputs, click_log):
    predictions = pq.read_table(downloaded_outputs / "scores.parquet").to_pydict()

    scores = Scorer(downloaded_outputs / "serving").score(pyarrow.csv.read_csv(click_log))

    assert scores == pytest.approx(predictions["score"], abs=1e-5)


def test_quantized_export_is_uploaded_with_its_keys_and_scales(downloaded_outputs):
    file_names = {path.name for path in downloaded_outputs.iterdir()}

    assert {"items.npy", "items.keys.json", "items.scales.npy"} < file_names


def test_warm_start_reads_a_vector_file_from_a_bucket(run_started_from_vectors):
    assert RunDirectory(run_started_from_vectors).checkpoints.list_steps() == [1]


def test_no_file_contains_the_credentials(
    restored_run,
    unmirrored_run,
    run_started_from_mirror,
    run_started_from_vectors,
    downloaded_outputs,
):
    directories = [
        restored_run,
        unmirrored_run,
        run_started_from_mirror,
        run_started_from_vectors,
        downloaded_outputs,
    ]
    paths = [path for directory in directories for path in directory.rglob("*") if path.is_file()]

    for path in paths:
        contents = path.read_bytes()
        assert ACCESS_KEY_ID.encode() not in contents, path
        assert SECRET_ACCESS_KEY.encode() not in contents, path


# Failures during an upload. The three fixtures are consecutive jobs that use the same mirror.


@dataclass(frozen=True)
class InterruptedUpload:
    run_dir: Path
    stderr: str
    step_before: int  # The mirror's newest step before the interruption.
    step_after: int
    damaged_steps: list[int]


def count_checkpoint_prefixes(mirror):
    """Count the committed and the partial checkpoints."""
    return len(list((mirror.root / "checkpoints").iterdir()))


def find_damaged_steps(mirror):
    damaged_steps = []
    for step in mirror.list_steps():
        try:
            Checkpoint(mirror.root / f"checkpoints/step-{step:09}").verify_files()
        except DamagedCheckpointError:
            damaged_steps.append(step)
    return damaged_steps


def wait_for_upload_in_progress(mirror):
    """Wait for a new committed checkpoint and then a partial one. Return the newest step."""
    previous_step = get_newest_step(mirror)
    wait_until(lambda: get_newest_step(mirror) > previous_step)
    wait_until(lambda: count_checkpoint_prefixes(mirror) > len(mirror.list_steps()) > 0)
    return get_newest_step(mirror)


def start_mirrored_job(run_dir, overrides):
    overrides = [*overrides, f"checkpoint.mirror={INTERRUPTED_MIRROR_URL}", f"run_dir={run_dir}"]
    return start_process([*SHARDVEC, "train", "dcnv2", *overrides, "--nproc=2"])


@pytest.fixture(scope="module")
def frequent_save_overrides(click_overrides):
    return [*click_overrides, "train.epochs=3", "train.batch_size=48", "checkpoint.every_seconds=0"]


@pytest.fixture(scope="module")
def mirror():
    return Mirror(S3Path(INTERRUPTED_MIRROR_URL))


@pytest.fixture(scope="module")
def job_kill(mirror, frequent_save_overrides, tmp_path_factory) -> InterruptedUpload:
    """The first job is killed during an upload."""
    run_dir = tmp_path_factory.mktemp("job_kill")
    with start_mirrored_job(run_dir, frequent_save_overrides) as job:
        step_before = wait_for_upload_in_progress(mirror)
        os.killpg(job.pid, signal.SIGKILL)
        _, stderr = job.communicate(timeout=60)

    step_after = get_newest_step(mirror)
    return InterruptedUpload(run_dir, stderr, step_before, step_after, find_damaged_steps(mirror))


@pytest.fixture(scope="module")
def server_outage(
    job_kill, server, mirror, frequent_save_overrides, tmp_path_factory
) -> InterruptedUpload:
    """The second job starts in an empty directory, and the server is killed during an upload."""
    run_dir = tmp_path_factory.mktemp("server_outage")
    with start_mirrored_job(run_dir, frequent_save_overrides) as job:
        step_before = wait_for_upload_in_progress(mirror)
        server.kill()
        try:
            _, stderr = job.communicate(timeout=200)
        finally:
            server.start()

    step_after = get_newest_step(mirror)
    return InterruptedUpload(run_dir, stderr, step_before, step_after, find_damaged_steps(mirror))


@pytest.fixture(scope="module")
def recovered_run(server_outage, train_model, frequent_save_overrides):
    """The third job runs in the second's directory, with the server available again."""
    overrides = [*frequent_save_overrides, f"checkpoint.mirror={INTERRUPTED_MIRROR_URL}"]
    return train_model("dcnv2", server_outage.run_dir, *overrides)


def test_job_kill_during_an_upload_loses_no_checkpoint(job_kill):
    assert job_kill.step_after >= job_kill.step_before
    assert job_kill.damaged_steps == []


def test_next_job_downloads_the_checkpoint_of_the_killed_job(server_outage):
    assert "Fetching step" in server_outage.stderr


def test_server_outage_during_an_upload_loses_no_checkpoint(server_outage):
    assert server_outage.step_after >= server_outage.step_before
    assert server_outage.damaged_steps == []


def test_job_trains_through_a_server_outage_and_reports_it(server_outage):
    assert f"error: Step {FINAL_STEP} is saved, but not mirrored" in server_outage.stderr


@pytest.mark.usefixtures("recovered_run")
def test_rerun_uploads_the_final_checkpoint(mirror):
    assert get_newest_step(mirror) == FINAL_STEP
    assert find_damaged_steps(mirror) == []


@pytest.mark.usefixtures("recovered_run")
def test_rerun_deletes_partial_uploads(mirror):
    assert count_checkpoint_prefixes(mirror) == 2


def test_interrupted_uploads_do_not_change_the_result(
    recovered_run, train_model, frequent_save_overrides, tmp_path
):
    train_model("dcnv2", tmp_path, *frequent_save_overrides)

    # The reference trains on one rank rather than two, so rounding errors differ.
    assert_same_state(read_stored_state(recovered_run), read_stored_state(tmp_path), tolerance=0.02)


# Incremental training


@pytest.fixture(scope="module")
def incremental_run(server, train_model, tmp_path_factory):
    """A run that read three daily objects, and was restored from its mirror between days."""
    run_dir = tmp_path_factory.mktemp("incremental")
    overrides = [
        *CLICKS,
        "data.train=s3://bucket/days",
        "data.incremental=true",
        "checkpoint.mirror=s3://bucket/runs/days",
    ]
    for day, log_path in enumerate(write_days(tmp_path_factory.mktemp("days"), range(3))):
        server.put_object(f"days/date={day}/part.csv", log_path.read_bytes())
        shutil.rmtree(run_dir)
        train_model("dcnv2", run_dir, *overrides)
    return run_dir


def test_each_increment_reads_only_the_new_object(incremental_run):
    increments = read_summary(incremental_run)["increments"]

    assert [increment["examples"] for increment in increments] == [600, 600, 600]


def test_restored_incremental_run_can_be_rolled_back(incremental_run, tmp_path):
    run_dir = shutil.copytree(incremental_run, tmp_path / "run")

    assert len(roll_back(RunDirectory(run_dir), 1)) == 2
