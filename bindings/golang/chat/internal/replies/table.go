package replies

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

//go:generate cp ../../../../../python/client/sglang_scheduler/text/reply_formats.json .

//go:embed reply_formats.json
var tableFile string

// ownName is the parser's name that stands for the checkpoint's own template.
const ownName = "response_template"

// An Entry is how one family writes its replies. It never changes, and is compiled on first use.
type Entry struct {
	Name string
	// Row is the entry as the table has it.
	Row      *jsonvalue.Object
	compiled func() (*template, error)
}

func newEntry(row *jsonvalue.Object) *Entry {
	compile := func() (*template, error) { return readTemplate(jsonvalue.At[any](row, "response_template")) }
	return &Entry{jsonvalue.At[string](row, "name"), row, sync.OnceValues(compile)}
}

// parseEntry makes an entry of a response_template from outside the table.
func parseEntry(name, source string) (*Entry, error) {
	spec, err := jsonvalue.Parse(source)
	if err != nil {
		return nil, err
	}
	row := new(jsonvalue.Object)
	row.Set("name", name)
	row.Set("response_template", spec)
	entry := newEntry(row)
	if _, err := entry.compiled(); err != nil {
		return nil, err
	}
	return entry, nil
}

// template panics only if the embedded table is damaged, as parseEntry checks all other entries.
func (e *Entry) template() *template {
	compiled, err := e.compiled()
	if err != nil {
		panic(fmt.Sprintf("the entry %q of reply_formats.json is invalid: %v", e.Name, err))
	}
	return compiled
}

// fields returns those that have one of the roles. A nil entry has none.
func (e *Entry) fields(wanted ...role) []*field {
	if e == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(e.template().fields), func(f *field) bool { return !slices.Contains(wanted, f.role) })
}

// ifItHas returns e if one of its fields has the role, and else nil.
func (e *Entry) ifItHas(wanted role) *Entry {
	if len(e.fields(wanted)) == 0 {
		return nil
	}
	return e
}

// entries returns the table in the order of detection. The default entry is last.
var entries = sync.OnceValue(func() (all []*Entry) {
	parsed, err := jsonvalue.Parse(tableFile)
	table, _ := parsed.(*jsonvalue.Object)
	if jsonvalue.At[json.Number](table, "version") != "1" {
		panic(fmt.Sprint("reply_formats.json is not of version 1: ", err))
	}
	for _, row := range jsonvalue.At[[]any](table, "formats") {
		all = append(all, newEntry(row.(*jsonvalue.Object)))
	}
	return all
})

// defaultEntry is for the JSON calls and the <think> block that most models write.
func defaultEntry() *Entry { return entries()[len(entries())-1] }

// A recipe says what a format is made of.
type recipe struct {
	// tools gives the calls, and is nil if none are offered. reasoning gives the thinking block.
	tools, reasoning *Entry
	// The default entry's fields of these roles are read as well.
	lenientCalls, lenientReasoning bool
}

func (r recipe) format() *format {
	chosen := slices.Compact(slices.DeleteFunc([]*Entry{r.tools, r.reasoning}, func(e *Entry) bool { return e == nil }))
	// The entries that know the model best say what its text looks like.
	own := slices.IndexFunc(chosen, func(e *Entry) bool { return e.Name == ownName })
	if own >= 0 {
		chosen = chosen[own : own+1]
	} else if len(chosen) > 1 {
		chosen = slices.DeleteFunc(chosen, func(e *Entry) bool { return e == defaultEntry() })
	}
	fields := slices.Concat(r.reasoning.fields(reasoningRole), r.tools.fields(callsRole))
	for _, entry := range chosen {
		fields = append(fields, entry.fields(textRole, markupRole)...)
	}
	fallbacks := slices.DeleteFunc(defaultEntry().fields(reasoningRole, callsRole), func(f *field) bool {
		return slices.Contains(fields, f) || f.role == callsRole && !r.lenientCalls || f.role == reasoningRole && !r.lenientReasoning
	})
	known := newFormat(fields, fallbacks)
	if own >= 0 {
		known.anchor = chosen[0].template().anchor
	}
	return known
}
