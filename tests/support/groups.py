from hypothesis import strategies as st

from kvferry.kv import Group


@st.composite
def groups(draw, kinds=("full", "window", "chunk", "state"), rows=(1, 2, 3), max_reach=12):
    row_tokens = draw(st.sampled_from(rows))
    kind, reach = draw(st.sampled_from(kinds)), draw(st.integers(1, max_reach))
    return Group(kind, reach, row_tokens * draw(st.integers(1, 3)), row_tokens)
