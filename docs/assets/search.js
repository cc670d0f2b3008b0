// The search reads a flag with the hyphens that hooks/search.py indexed. The box shows what was typed.
{
  const { get, set } = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value");
  const flags = /(?<=^|\s)(--[a-z][\w-]*|-[a-z]\b)/g;
  Object.defineProperty(document.querySelector(".md-search__input"), "value", {
    get() {
      return get.call(this).replace(flags, (flag) => flag.replaceAll("-", "\u2010"));
    },
    set,
  });
}
