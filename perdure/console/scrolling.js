// New text scrolls into view, unless the reader has scrolled up, is selecting or unfolding, or points at a prompt.

/** Gives a function that goes back to following the end. */
export function keepAtEnd(scroller, content) {
  let follows = true;
  let top = 0;
  scroller.onscroll = () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    follows = isAtEnd || (follows && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  scroller.onclick = ({ target }) => {
    if (target.closest("summary") && scroller.scrollTop > 0) follows = false;
  };
  const isHeld = () => scroller.querySelector(".prompt:hover") || scroller.matches(":active");
  const observer = new ResizeObserver(() => follows && !isHeld() && scroller.scrollTo(0, scroller.scrollHeight));
  for (const node of [scroller, content]) observer.observe(node);
  return () => (follows = true);
}
