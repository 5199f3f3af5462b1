"use strict";
for (const reproducer of document.querySelectorAll(".reproducer")) {
  const [button, details, code, status] =
    ["button", "details", "code", "[role=status]"].map((selector) => reproducer.querySelector(selector));
  button.hidden = false; // A mail program's preview runs no script, and shows no button.
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      status.textContent = "Copied. Save it as a .py file and run it with python.";
    } catch {
      // Browsers keep the clipboard from pages that are served over plain HTTP.
      details.open = true;
      getSelection().selectAllChildren(code);
      status.textContent = "This browser does not let the page copy. The script is selected, for you to copy.";
    }
  };
}
