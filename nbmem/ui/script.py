"""The little JavaScript that core ipywidgets lacks: uploads of any size, and Enter as a press of a button.

ipywidgets' own upload sends all files as one message, and Jupyter closes the kernel's connection on a message of over
10 MB. So the script cuts the files into pieces, and hands each to a hidden text box, which sends it as if it had been
typed. It waits for the kernel's receipt before the next. `uploader.py` is the other end.
"""

from html import escape

PIECE_BYTES = 2**20

_SCRIPT = """
const page = document.documentElement;
if (page.classList.contains("nbmem-scripted")) return;
page.classList.add("nbmem-scripted");
const PIECE_BYTES = %PIECE_BYTES%, MOST_PARTS = 500;

const inBase64 = blob => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result.split(",")[1] || "");
  reader.onerror = () => reject(reader.error);
  reader.readAsDataURL(blob);
});

// Resolves to whether the kernel wants more. An observer, unlike a timer, is not slowed in a tab that is out of view.
const send = (uploader, piece) => new Promise(resolve => {
  const receipts = uploader.querySelector(".nbmem-receipt");
  const patience = setTimeout(() => uploader.dataset.waiting = "", 10000);
  const observer = new MutationObserver(() => {
    const receipt = receipts.querySelector(`[data-piece="${piece.batch}-${piece.number}"]`);
    if (!receipt) return;
    observer.disconnect();
    clearTimeout(patience);
    delete uploader.dataset.waiting;
    resolve("more" in receipt.dataset);
  });
  observer.observe(receipts, {childList: true, subtree: true});
  const box = uploader.querySelector(".nbmem-pieces input");
  box.value = JSON.stringify(piece);
  box.dispatchEvent(new Event("change", {bubbles: true}));
});

async function upload(uploader, files) {
  const batch = Math.random().toString(36).slice(2);
  const total_bytes = files.reduce((sum, file) => sum + file.size, 0);
  let number = 0, parts = [], room = PIECE_BYTES;
  const flush = more => {
    const piece = {batch, number: number++, total_bytes, parts, ...more};
    parts = [];
    room = PIECE_BYTES;
    return send(uploader, piece);
  };
  for (const file of files) {
    const name = file.webkitRelativePath || file.name;
    let offset = 0;
    do {
      const blob = file.slice(offset, offset + room, "application/octet-stream");
      try {
        parts.push({name, offset, data: await inBase64(blob)});
      } catch {
        return flush({unreadable: name});
      }
      offset += blob.size;
      room -= blob.size;
      if ((!room || parts.length >= MOST_PARTS) && !await flush({})) return;
    } while (offset < file.size);
  }
  await flush({is_last: true});
}

document.addEventListener("click", event => {
  const button = event.target.closest?.(".nbmem-uploader button");
  if (button && !("sending" in button.closest(".nbmem-uploader").dataset)) button.nextElementSibling.click();
}, true);

document.addEventListener("change", async ({target}) => {
  if (!target.matches?.(".nbmem-uploader input[type=file]") || !target.files.length) return;
  const uploader = target.closest(".nbmem-uploader");
  uploader.dataset.sending = "";
  try {
    await upload(uploader, [...target.files]);
  } finally {
    delete uploader.dataset.sending;
    target.value = "";  // Or choosing the same file again would count as no change.
  }
}, true);

// The box sends its text when it gets Enter, so the click must come after that.
document.addEventListener("keydown", event => {
  const row = event.key === "Enter" && !event.isComposing && event.target.closest?.(".nbmem-enters");
  if (row && event.target.matches("input")) setTimeout(() => row.querySelector("button").click());
}, true);
""".replace("%PIECE_BYTES%", str(PIECE_BYTES))

# A <script> inside a widget never runs, but the handler of a picture that fails to load does.
SCRIPT_HTML = f'<img alt="" src="data:," onerror="{escape(_SCRIPT)}">'
