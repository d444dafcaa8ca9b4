import js from "@eslint/js";

const HTML_PARSERS = [
  "innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "parseHTMLUnsafe",
  "createContextualFragment", "parseFromString", "srcdoc", "write", "writeln",
];

export default [
  { ignores: ["page/vendor/"] },
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      // tsc checks names, and knows the browser's.
      "no-undef": "off",
      "no-restricted-properties": [
        "error",
        ...HTML_PARSERS.map((property) => ({ property, message: "Model output is never HTML." })),
      ],
    },
  },
];
