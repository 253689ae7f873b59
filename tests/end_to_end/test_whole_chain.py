"""The documented comparison of detector and tracker pairs, on a synthetic sequence in BrackishMOT's layout."""

import cv2

from fishray.synthetic.scene import Scene
from tests.support.archives import SIZE, use_serial_executor
from tests.support.whole_chain import score_chains


def test_each_chain_is_scored_against_the_chosen_classes(tmp_path, monkeypatch):
    directory, scene, rows = tmp_path / "test" / "brackishMOT-04", Scene(4, 3, 4, SIZE), []
    for name in ("img1", "gt"):
        (directory / name).mkdir(parents=True)
    for frame in range(1, 16):
        shot = scene.render_frame(1 + frame / 15)
        cv2.imwrite(directory / "img1" / f"{frame:06}.jpg", shot.pixels[..., ::-1])
        rows += [
            f"{frame},{n},{x},{y},{right - x},{bottom - y},1,{1 + 4 * (n % 2)},1"
            for n, (x, y, right, bottom) in shot.boxes.items()
        ]
        rows += [f"{frame},9,5,190,20,20,1,4,1"]  # a starfish
    (directory / "gt" / "gt.txt").write_text("\n".join(rows))
    (directory / "seqinfo.ini").write_text("[Sequence]\nframeRate=15\nseqLength=15\nimWidth=384\nimHeight=216\n")
    use_serial_executor(monkeypatch)

    botsort, sort = score_chains(
        directory.parent, tmp_path / "out", [1, 5], [["starter", "botsort"], ["starter", "sort"]]
    )

    assert botsort["true_identities"] == sort["true_identities"] == 3
    assert botsort["HOTA"] > 60
    assert botsort["HOTA"] != sort["HOTA"]
