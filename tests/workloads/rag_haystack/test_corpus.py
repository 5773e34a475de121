import gzip
import os
from collections import Counter

import pytest

from agentsched import InputError
from agentsched.workloads.rag_haystack.corpus import language_reference, read_corpus
from agentsched.workloads.rag_haystack.passages import paragraphs


def test_files_are_found_at_any_depth_and_in_any_case(tmp_path):
    for name in ("a.txt", "x/y/B.MD", "x/c.Html", "d.pdf", ".git/e.txt", "._a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("words")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "x")
    corpus = read_corpus(tmp_path)
    assert list(corpus.texts) == ["a.txt", "x/c.Html", "x/y/B.MD"]
    assert (corpus.skipped, corpus.other_files) == ((), 1)
    assert list(read_corpus(tmp_path / "x/y/B.MD").texts) == ["B.MD"]


def test_html_gives_what_a_reader_sees(tmp_path):
    (tmp_path / "page.html").write_text(
        "<title>Menu</title><style>p {color: red}</style><script>let a = '<p>no</p>'</script><!-- no -->"
        "<p>Fish &amp; <b>ch</b>ips<br>daily<ul><li>cod<li>hake</ul><table><tr><td>small<td>4</table>"
    )
    text = read_corpus(tmp_path).texts["page.html"]
    assert paragraphs(text) == ["Menu", "Fish & chips daily", "cod", "hake", "small 4"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_common_encodings(tmp_path, name, encoding):
    (tmp_path / name).write_bytes("Café, 5 €".encode(encoding))
    assert read_corpus(tmp_path).texts[name] == "Café, 5 €"


@pytest.mark.parametrize("saved_as", ["shift_jis", "utf-8"])
def test_a_declared_charset_is_used_unless_the_page_was_converted(tmp_path, saved_as):
    (tmp_path / "a.html").write_bytes('<meta charset="Shift_JIS">東京の天気'.encode(saved_as))
    assert read_corpus(tmp_path).texts["a.html"] == "東京の天気"


def test_every_unreadable_file_is_reported(tmp_path):
    (tmp_path / "good.txt").write_text("words")
    (tmp_path / "binary.txt").write_bytes(bytes(range(256)))
    (tmp_path / "dangling.md").symlink_to(tmp_path / "gone")
    (tmp_path / "empty.html").write_text("<script>go()</script>")
    os.mkfifo(tmp_path / "pipe.txt")
    corpus = read_corpus(tmp_path)
    assert list(corpus.texts) == ["good.txt"]
    for name, reason in zip(("binary", "dangling", "empty", "pipe"), corpus.skipped, strict=True):
        assert f"/{name}." in reason


def test_an_empty_corpus_names_its_cause(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_corpus(tmp_path / "missing")
    with pytest.raises(InputError, match=r"is empty: it holds no \.txt"):
        read_corpus(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n---\n")
    with pytest.raises(InputError, match=r"is empty: .*blank\.txt holds no text"):
        read_corpus(tmp_path)


def test_shared_text_stays_in_the_most_specific_topic():
    texts = language_reference().texts
    sentence = 'The "while" statement is used for repeated execution'
    assert [topic for topic, text in texts.items() if sentence in text] == ["while"]
    long = Counter(block for text in texts.values() for block in paragraphs(text) if len(block) > 200)
    assert sum(count > 1 for count in long.values()) < len(long) / 50


def test_gzipped_files_are_read_in_their_own_charset(tmp_path):
    (tmp_path / "a.MD.gz").write_bytes(gzip.compress("cafe\u0301".encode()))
    page = '<meta charset="shift_jis"><p>日本語</p>'
    (tmp_path / "b.html.gz").write_bytes(gzip.compress(page.encode("shift_jis")))
    assert [text.strip() for text in read_corpus(tmp_path).texts.values()] == ["café", "日本語"]
