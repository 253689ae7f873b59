"""A small MOTChallenge sequence: two fish, of classes 1 and 2, in 30 frames."""

SEQINFO = "[Sequence]\nframeRate=10\nseqLength=40\nimWidth=640\nimHeight=480\n"


def format_mot_rows(ids=(1, 2), confidence=1, frames=range(1, 31), delay=0):
    return "".join(
        f"{frame + delay},{identity},{100 + 2 * frame},{100 * fish},40,20,{confidence},{fish},1\n"
        for frame in frames
        for fish, identity in enumerate(ids, 1)
    )


def write_files(directory, files):
    for name, text in files.items():
        if text is not None:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
    return directory


def write_sequence(directory, changes=None):
    files = {"det/det.txt": format_mot_rows((-1, -1), 0.9), "gt/gt.txt": format_mot_rows(), "seqinfo.ini": SEQINFO}
    return write_files(directory, files | (changes or {}))
