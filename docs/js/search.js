// Lets a reader paste a whole error line into the search box.
//
// The theme hands the box's text to lunr, which reads quotes, colons and dashes as its query language: "--resume" is
// a syntax error, and finds nothing. The theme has no setting for that, so the text is rewritten on its way to the
// worker that runs lunr. In what comes out, `word^N` matches that word with weight N, and `word` any word that starts so.

const PASTED = 6; // This many words are taken for a pasted line, whose words are all complete.

function toQuery(text) {
  const words = [...new Set(text.toLowerCase().match(/\w+/g))];
  if (words.length >= PASTED) {
    // The page that opens highlights each word even inside other words, so the shortest are left out.
    return words.filter(word => word.length > 2).map(word => `${word}^1`).join(" ");
  }
  return words
    .filter(word => words.length === 1 || !/^[a-z]$/.test(word)) // the F of F.relu
    .map(word => `${word}^10 ${word}`) // so that matmul comes before matmul_all_reduce
    .join(" ");
}

const post = Worker.prototype.postMessage;
Worker.prototype.postMessage = function (message, ...rest) {
  const isQuery = typeof message?.data === "string";
  post.call(this, isQuery ? { ...message, data: toQuery(message.data) } : message, ...rest);
};

// The theme searches when a key is released, and a paste with a mouse or a finger releases none.
const box = document.querySelector(".md-search__input");
box?.addEventListener("input", () => box.dispatchEvent(new Event("keyup")));
