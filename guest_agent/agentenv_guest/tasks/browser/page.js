// Runs in every page before the page's own scripts. Serializes the page as text, and resolves refs
// (the numbers in that text) to elements. Thrown strings are part of observations, so they are fixed.
// The caller appends the argument list. A save of revision 1 must replay with the same text.
((revision) => {
  if (window.__agentenv) return;
  const MAX_TEXT_LENGTH = 100000;
  const CONTROL_TAGS = new Set(["BUTTON", "INPUT", "SELECT", "TEXTAREA", "SUMMARY"]);
  const DATE_INPUT_TYPES = new Set(["date", "time", "datetime-local", "month", "week"]);
  const SKIPPED_TAGS = new Set(["SCRIPT", "STYLE", "NOSCRIPT", "TEMPLATE", "HEAD"]);
  const INTERACTIVE_ROLES =
    /^(button|link|checkbox|radio|tab|option|switch|slider|textbox|combobox|menuitem|treeitem)/;
  const POINTER_EVENTS = new Set(["click", "dblclick", "mousedown", "mouseup", "pointerdown"]);
  if (revision > 1) POINTER_EVENTS.add("pointerup");
  const notes = [];
  const refsByElement = new WeakMap();
  const elementsByRef = [null];
  const elementsWithListeners = new WeakSet();

  // No DOM API reveals that a script has added a pointer listener to an element.
  const nativeAddEventListener = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (type) {
    if (POINTER_EVENTS.has(type) && this instanceof Element) elementsWithListeners.add(this);
    return nativeAddEventListener.apply(this ?? window, arguments);
  };
  // The print preview would block the page in a headed browser. Headless, print() has no effect.
  window.print = () => {};
  // A blinking caret would make screenshots nondeterministic.
  const stylesheet = new CSSStyleSheet();
  stylesheet.replaceSync("* { caret-color: transparent !important }");
  document.adoptedStyleSheets = [stylesheet];

  const collapseWhitespace = (text) => text.replace(/\s+/g, " ").trim();
  const quoteText = (text) => JSON.stringify(text.slice(0, 500));
  const hasListener = (element) => elementsWithListeners.has(element);
  // A form's named fields, and a document's named forms and frames, shadow native properties.
  const getNativeProperty = (node, name) => Reflect.get(Object.getPrototypeOf(node), name, node);

  // Indexes the labels once per root, because `element.labels` searches the whole page each time.
  function findLabel(element, labelsByRoot) {
    const root = element.getRootNode();
    if (!labelsByRoot.has(root)) {
      const entries = Array.from(root.querySelectorAll("label"), (label) => [label.control, label]);
      labelsByRoot.set(root, new Map(entries.reverse()));
    }
    return labelsByRoot.get(root).get(element);
  }

  // Returns the control that `element` is the label of, if only the label is rendered.
  function getHiddenControl(element) {
    const control = revision > 1 && element.tagName === "LABEL" && element.control;
    return control && !control.checkVisibility({ visibilityProperty: true }) ? control : null;
  }

  // Returns null for an element that is not interactive.
  function getControlType(element, style, parentStyle) {
    const tag = element.tagName, role = element.getAttribute("role");
    const hiddenControl = getHiddenControl(element);
    if (/^(checkbox|radio|file|submit|reset|button)$/.test(hiddenControl?.type)) return hiddenControl.type;
    const isLink = (tag === "AREA" || tag === "a") && element.matches(":any-link"); // "a" is SVG's.
    if (revision > 1 && isLink) return "link";
    if (tag === "INPUT") return element.type === "text" ? "textbox" : element.type;
    if (CONTROL_TAGS.has(tag)) return tag.toLowerCase();
    if (role && INTERACTIVE_ROLES.test(role)) return role;
    if (tag === "A" && element.hasAttribute("href")) return "link";
    if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
    const isListening = element.ownerDocument.defaultView.__agentenv?.hasListener(element);
    const hasPointer = style.cursor === "pointer" && parentStyle?.cursor !== "pointer";
    const hasHandler = revision > 1 ? [...POINTER_EVENTS].some((type) => element["on" + type])
      : element.onclick || element.onmousedown;
    const isClickable = isListening || hasHandler || hasPointer;
    return isClickable && tag !== "BODY" && tag !== "HTML" ? "clickable" : null;
  }

  // Returns a line such as `[4] button "Sign in"`, and assigns the ref on first use.
  function formatControl(element, controlType, text, labelsByRoot) {
    if (!refsByElement.has(element)) {
      refsByElement.set(element, elementsByRef.push(new WeakRef(element)) - 1);
    }
    const control = getHiddenControl(element) ?? element;
    const getAttribute = (name) => element.getAttribute(name);
    const name = text || getAttribute("aria-label") || findLabel(element, labelsByRoot)?.innerText ||
      getAttribute("placeholder") || getAttribute("title") || getAttribute("alt") ||
      getAttribute("name") || getAttribute("id") || getAttribute("class") || "";
    const parts = [`[${refsByElement.get(element)}]`, controlType, quoteText(collapseWhitespace(name))];
    if (controlType === "checkbox" || controlType === "radio") {
      const isChecked = control.checked ?? getAttribute("aria-checked") === "true";
      parts.push(isChecked ? "checked" : "unchecked");
    } else if (element.tagName === "SELECT") {
      const formatOptions = (options) =>
        Array.from(options, (option) => quoteText(collapseWhitespace(option.text))).join(", ");
      parts.push(`value=${formatOptions(element.selectedOptions)}`);
      parts.push(`options=[${formatOptions(element.options)}]`);
    } else if (element.tagName === "INPUT" || element.tagName === "TEXTAREA") {
      const value = controlType === "password" ? "*".repeat(element.value.length) : element.value;
      parts.push("value=" + quoteText(value));
    }
    if (control.disabled) parts.push("disabled");
    return `\n${parts.join(" ")}\n`;
  }

  function getRenderedChildren(element) {
    if (element.tagName === "IFRAME") return element.contentDocument?.childNodes ?? [];
    if (element.tagName === "SLOT") return element.assignedNodes({ flatten: true });
    if (element.tagName === "DETAILS" && !element.open) return element.querySelectorAll(":scope > summary");
    return getNativeProperty(element.shadowRoot ?? element, "childNodes");
  }

  function serializePage(ignoredIds) {
    const labelsByRoot = new Map();
    // A lower bound on the text's length so far, so that only a truncated page stops early.
    let minLength = 0;
    function serializeNode(node, parentStyle) {
      if (node.nodeType === Node.TEXT_NODE) {
        if (parentStyle.visibility !== "visible") return "";
        minLength += collapseWhitespace(node.data).length;
        return node.data.replace(parentStyle.whiteSpace.startsWith("pre") ? /[^\S\n]+/g : /\s+/g, " ");
      }
      if (node.nodeType !== Node.ELEMENT_NODE || SKIPPED_TAGS.has(node.tagName)) return "";
      if (ignoredIds.includes(node.id)) return "";
      const style = getComputedStyle(node);
      // An image map's areas are clicked on its image, so they have no box of their own.
      if (style.display === "none" && !(revision > 1 && node.tagName === "AREA")) return "";
      const controlType = style.visibility === "visible" && getControlType(node, style, parentStyle);
      let text = node.tagName === "IMG" && node.alt && style.visibility === "visible" ? ` ${node.alt} ` : "";
      if (node.tagName !== "SELECT" && node.tagName !== "TEXTAREA") {
        for (const child of getRenderedChildren(node)) {
          if (minLength > MAX_TEXT_LENGTH) break;
          text += serializeNode(child, style);
        }
      }
      if (controlType) {
        // A control with nested refs or long text is listed before its contents, not named by them.
        const isContainer = text.length > 200 || /\n\[\d+\] /.test(text);
        const name = isContainer ? "" : collapseWhitespace(text);
        const line = formatControl(node, controlType, name, labelsByRoot);
        minLength += line.trim().length - name.length;
        return isContainer ? line + text + "\n" : line;
      }
      if (style.display === "table-cell") return text + " | ";
      const isInline = style.display.startsWith("inline") || style.display === "contents";
      return isInline && node.tagName !== "BR" && node.tagName !== "text" ? text : `\n${text}\n`;
    }
    const body = document.documentElement ? serializeNode(document.documentElement, null) : "";
    const lines = [getNativeProperty(document, "title"), ...body.split("\n")]
      .map((line) => line.trim().replace(/ ?\|$/, ""));
    const text = lines.filter((line) => line).join("\n");
    const isTruncated = minLength > MAX_TEXT_LENGTH || text.length > MAX_TEXT_LENGTH;
    return (isTruncated ? text.slice(0, MAX_TEXT_LENGTH) + "\n[... cut ...]" : text).toWellFormed();
  }

  function describePage(ignoredIds) {
    try {
      return serializePage(ignoredIds);
    } catch (error) {
      return `[the page could not be read: ${error}]`.toWellFormed();
    }
  }

  function resolveRef(ref) {
    const element = elementsByRef[ref]?.deref();
    if (!element?.isConnected) throw `the page has no element ${ref}`;
    return element;
  }

  // Scrolls the element into view, and returns its center in its own frame's viewport.
  function revealCenter(element, ref) {
    const mapName = element.tagName === "AREA" && element.closest("map")?.name;
    const image = mapName && element.getRootNode().querySelector(`img[usemap="#${CSS.escape(mapName)}"]`);
    const box = image || element;
    box.scrollIntoView({ block: "nearest", inline: "nearest", behavior: "instant" });
    const rect = box.getClientRects()[0];
    if (!rect) throw `element ${ref} is hidden`;
    const coordinates = image ? (element.coords.match(/-?[\d.]+/g) ?? []).map(Number) : [];
    if (coordinates.length < 2) return [rect.left + rect.width / 2, rect.top + rect.height / 2];
    if (/^circ/i.test(element.shape)) coordinates.length = 2; // The third is the radius.
    const getMean = (axis) => {
      const values = coordinates.filter((_, index) => index % 2 === axis);
      return values.reduce((sum, value) => sum + value) / values.length;
    };
    return [rect.left + getMean(0), rect.top + getMean(1)];
  }

  // Returns the element that would receive a click at the point instead of `element`, if any.
  function findCover(element, x, y) {
    const target = element.getRootNode().elementFromPoint(x, y);
    const isReached = (node) => node && (node === element || node.control === element ||
      isReached(node.assignedSlot ?? node.parentElement ?? node.parentNode?.host));
    return !target || isReached(target) ? null : target;
  }

  function describeElement(element) {
    const ref = refsByElement.get(element), text = collapseWhitespace(element.textContent).slice(0, 80);
    return (ref ? `element ${ref}` : `<${element.localName}>`) + (text ? " " + quoteText(text) : "");
  }

  // Scrolls the element into view, and returns the point to click in the top-level viewport.
  function getClickPoint(ref) {
    const element = resolveRef(ref);
    let [x, y] = revealCenter(element, ref);
    let cover = revision > 1 && findCover(element, x, y);
    // A styled checkbox is often clipped or moved off the page, and is operated by its label.
    const label = revision > 1 && /^(checkbox|radio)$/.test(element.type) &&
      [...element.labels].find((candidate) => candidate.checkVisibility());
    if (label && (cover || !element.ownerDocument.elementFromPoint(x, y))) {
      [x, y] = revealCenter(label, ref);
      cover = findCover(label, x, y);
    }
    for (let view = element.ownerDocument.defaultView; view !== window; view = view.parent) {
      const frame = view.frameElement, frameRect = frame.getBoundingClientRect();
      x += frameRect.left + frame.clientLeft;
      y += frameRect.top + frame.clientTop;
      cover = (revision > 1 && findCover(frame, x, y)) || cover;
    }
    if (cover) notes.push(`element ${ref} is covered, so the click went to ${describeElement(cover)}`);
    return [x, y];
  }

  const takeNotes = () => notes.splice(0).map((note) => note.toWellFormed());

  function dispatchChangeEvents(element) {
    for (const type of ["input", "change"]) element.dispatchEvent(new Event(type, { bubbles: true }));
  }

  // Sets a date input from text in the format of its `value`, which the observation shows, and
  // returns whether it did. Keystrokes would fill the fields in the locale's order instead.
  function setDateValue(element, text) {
    if (element.tagName !== "INPUT" || !DATE_INPUT_TYPES.has(element.type)) return false;
    const probe = element.cloneNode();
    probe.value = text;
    if (text && !probe.value) {
      element.blur(); // Refocusing makes keystrokes start at the first field.
      element.focus();
      return false;
    }
    Reflect.set(Object.getPrototypeOf(element), "value", text, element); // Bypass React's setter.
    dispatchChangeEvents(element);
    return true;
  }

  // Focuses the element and selects its contents, so that keystrokes replace them. Returns true if
  // the text has already been set, and no keystrokes are needed.
  function prepareTyping(ref, text) {
    const element = resolveRef(ref);
    const isEditable = element.isContentEditable || (element.select && element.matches(":read-write"));
    if (!isEditable) throw `element ${ref} takes no text`;
    element.focus();
    if (element.select) element.select();
    else element.ownerDocument.getSelection().selectAllChildren(element);
    return setDateValue(element, text);
  }

  function selectOption(ref, text) {
    const element = resolveRef(ref);
    if (element.tagName !== "SELECT" || element.disabled) throw `element ${ref} is no list to choose from`;
    const options = Array.from(element.options).filter((option) => !option.disabled);
    const match = options.find((option) => collapseWhitespace(option.text) === collapseWhitespace(text)) ??
      options.find((option) => option.value === text);
    if (!match) throw `element ${ref} has no option ${quoteText(text)}`;
    match.selected = !(element.multiple && match.selected);
    dispatchChangeEvents(element);
  }

  // Scrolls the innermost scrollable element at the point, like the mouse wheel but synchronously.
  function scrollAtPoint(x, y, distance) {
    let element = document.elementFromPoint(x, y);
    const frameScroller = element?.contentDocument?.scrollingElement;
    for (element = frameScroller ?? element; element; element = element.parentElement) {
      const previousTop = element.scrollTop;
      if (element === frameScroller || /auto|scroll/.test(getComputedStyle(element).overflowY)) {
        element.scrollBy({ top: distance, behavior: "instant" });
      }
      if (element.scrollTop !== previousTop) return;
    }
    window.scrollBy({ top: distance, behavior: "instant" });
  }

  // Works only during a user gesture.
  function clearClipboard() {
    const copyEmptyText = (event) => {
      event.clipboardData.setData("text/plain", "");
      event.preventDefault();
      event.stopImmediatePropagation();
    };
    addEventListener("copy", copyEmptyText, { capture: true, once: true });
    document.execCommand("copy");
  }

  const exports = {
    describePage, getClickPoint, prepareTyping, selectOption, scrollAtPoint, clearClipboard, hasListener,
    takeNotes,
  };
  Object.defineProperty(window, "__agentenv", { value: Object.freeze(exports) });
})
