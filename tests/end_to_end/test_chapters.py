import av

import fishray
from fishray.synthetic.scene import Scene
from tests.support.archives import FAST_OVERRIDES, FPS, SIZE, read_result_table, use_serial_executor

_PER_FILE_COLUMNS = {"deployment", "sequence_id", "video_id", "frame", "time_s", "max_n_video_id", "max_n_frame"}


def write_lossless_video(path, images):
    """Encode losslessly, so that an image decodes to the same pixels in any file."""
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w", format="mp4") as container:
        stream = container.add_stream("libx264", FPS, {"qp": "0", "preset": "ultrafast"}, width=SIZE[0], height=SIZE[1])
        for image in [*(av.VideoFrame.from_ndarray(image, "rgb24") for image in images), None]:
            container.mux(stream.encode(image))


def test_chapters_give_the_counts_of_the_uncut_clip(tmp_path, monkeypatch):
    scene = Scene(seed=4, fish_count=3, duration_s=3, size=SIZE)
    images = [scene.render_frame(frame / FPS).pixels for frame in range(3 * FPS)]
    write_lossless_video(tmp_path / "videos" / "uncut.mp4", images)
    for chapter, chapter_images in enumerate((images[:7], images[7:19], images[19:]), 1):
        write_lossless_video(tmp_path / "videos" / f"GX0{chapter}0001.MP4", chapter_images)
    use_serial_executor(monkeypatch)

    settings = FAST_OVERRIDES | {"count.bin_s": 0.5, "count.line": "vertical"}
    fishray.run(tmp_path / "videos", tmp_path / "results", "starter", overrides=settings)

    for name in ("counts", "frame_counts", "time_bins", "crossings", "groups"):
        rows = {"GX0001": [], "uncut": []}
        for row in read_result_table(tmp_path / "results", name).to_pylist():
            rows[row["deployment"]].append(
                {key: row[key] for key in row.keys() - _PER_FILE_COLUMNS - {"max_n_video_time_s"}}
            )
        assert rows["GX0001"] == rows["uncut"] != [], name
