// What test_browser.py measures inside a page.
const everyElement = () => [...document.querySelectorAll("body *")].filter((x) => x.checkVisibility());

// Of the history's series, the first two.
window.openEverything = async () => {
  for (const details of document.querySelectorAll("details:not(.series:nth-child(n + 3))")) details.open = true;
  while (document.querySelector(".series[open]:not(:has(.detail))")) await new Promise(setTimeout);
};

// Each text with its contrast ratio, as WCAG 2 defines it.
window.contrasts = () => {
  const luminance = (colour) => {
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = colour.match(/[\d.]+/g).map((x) => linear(x / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const background = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? background(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((x) => x instanceof Text && x.data.trim());
  return everyElement().filter(hasText).map((element) => {
    const ink = getComputedStyle(element)[element instanceof SVGElement ? "fill" : "color"];
    const [dark, light] = [ink, background(element)].map(luminance).sort((a, b) => a - b);
    return [element.textContent.slice(0, 40), (light + 0.05) / (dark + 0.05)];
  });
};

// Focuses the first of all that can be used or scrolled, and strikes off each that gets a visible focus.
window.watchFocus = () => {
  const scrolls = (x) => x.scrollWidth > x.clientWidth && getComputedStyle(x).overflowX === "auto";
  const usable = (x) => x.matches("a, button, input, select, summary, [tabindex]") || x.onclick || x.onpointerdown;
  const controls = everyElement().filter((x) => usable(x) || scrolls(x));
  const waiting = new Set(controls);
  addEventListener("focusin", ({ target }) => {
    const { outlineStyle, outlineWidth } = getComputedStyle(target);
    if (outlineStyle !== "none" && parseFloat(outlineWidth) >= 2) waiting.delete(target);
  });
  window.notYetFocused = () => [...waiting].map((x) => x.outerHTML.slice(0, 80));
  controls[0].focus();
  return controls.length;
};

// The number of lines over which a word in an element is spread.
window.linesOf = (selector, word) => {
  const texts = document.createTreeWalker(document.querySelector(selector), NodeFilter.SHOW_TEXT);
  while (!texts.nextNode().data.includes(word));
  const [node, range] = [texts.currentNode, new Range()];
  range.setStart(node, node.data.indexOf(word));
  range.setEnd(node, range.startOffset + word.length);
  return range.getClientRects().length;
};
