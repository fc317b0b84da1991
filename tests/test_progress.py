import io

from imatrix import progress
from imatrix.progress import Progress


def test_nothing_is_printed_unless_enabled(capsys):
    with Progress(False, "Working", 10) as bar:
        bar.advance(10)
        bar.show("text")
    assert capsys.readouterr() == ("", "")


def test_without_a_terminal_progress_comes_as_occasional_plain_lines(capsys, monkeypatch):
    with Progress(True, "Working", 100) as bar:
        bar.advance(1)
        bar.advance(1)
        monkeypatch.setattr(progress, "LINE_SECONDS", 0)
        bar.show("going well")
        bar.advance(1)
        bar.total = None
        bar.advance(1)
    out, err = capsys.readouterr()
    first, second = err.removesuffix("\n").split("\n")
    assert first.startswith("Working: 3/100 [") and first.endswith("tok/s, going well]")
    assert second.startswith("Working: 4") and "<" not in second
    assert out == "" and "\r" not in err


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with Progress(True, "Working") as bar:
        bar.total = 2000
        bar.advance(1000)
    assert "\rWorking:  50%|" in terminal.getvalue()


def test_a_function_is_called_in_place_of_printing(capsys):
    reports = []
    with Progress(reports.append, "Working", 10) as bar:
        bar.advance(4)
        bar.advance(6)
    assert reports == [("Working", 4, 10, "tok"), ("Working", 10, 10, "tok")]
    assert capsys.readouterr() == ("", "")


def test_a_closed_standard_error_stops_nothing(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    with Progress(True, "Working", 10) as bar:
        bar.advance(10)
        stream.close()
    assert bar.total == 10
