package backup

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A Point is stored as a snapshot with these tags, which restic keeps when it copies or rewrites one. They are a
// stored format: add tags, never change them. A snapshot without ownTag is someone else's, and is left alone.
const (
	ownTag    = volume.DriverName
	manualTag = "manual"
	hardTag   = "hard"
	blockTag  = "block"

	clusterTag = "cluster="
	volumeTag  = "volume="
	classTag   = "class="
	lineTag    = "line="
	sizeTag    = "size="
	blobTag    = "blob="
	groupTag   = "with="   // once for each claim
	accessTag  = "access=" // once for each mode
)

// point is a Point with what only its repository needs.
type point struct {
	volume.Point
	snapshot  restic.Snapshot
	blobBytes int64
}

func (p point) toSnapshot(tree restic.ID, began time.Time) restic.Snapshot {
	s := restic.Snapshot{
		Time: p.Time, Tree: tree, Paths: []string{"/" + scan.TreeName}, Hostname: p.Line,
		Summary: restic.Summary{Start: began, End: time.Now().UTC(), Added: p.Added, Files: p.Files, Bytes: p.Bytes},
		Tags: []string{
			ownTag, clusterTag + p.Cluster, volumeTag + p.Volume, lineTag + p.Line,
			sizeTag + strconv.FormatInt(p.Size, 10), blobTag + strconv.FormatInt(p.blobBytes, 10),
		},
	}
	if p.Class != "" {
		s.Tags = append(s.Tags, classTag+p.Class)
	}
	for _, name := range p.Group {
		s.Tags = append(s.Tags, groupTag+name)
	}
	for _, mode := range p.AccessModes {
		s.Tags = append(s.Tags, accessTag+mode)
	}
	if p.Manual {
		s.Tags = append(s.Tags, manualTag)
	}
	if p.Hard {
		s.Tags = append(s.Tags, hardTag)
	}
	if p.Block {
		s.Paths, s.Tags = []string{"/" + scan.ImageName}, append(s.Tags, blockTag)
	}
	return s
}

// pointsOf gives the oldest first.
func pointsOf(claim volume.Claim, snapshots []restic.Snapshot) (points []point) {
	for _, s := range snapshots {
		if !slices.Contains(s.Tags, ownTag) {
			continue
		}
		values := map[string][]string{}
		for _, tag := range s.Tags {
			name, value, _ := strings.Cut(tag, "=")
			values[name+"="] = append(values[name+"="], value)
		}
		text := func(tag string) string { return cmp.Or(values[tag]...) }
		number := func(tag string) int64 {
			n, _ := strconv.ParseInt(text(tag), 10, 64)
			return n
		}
		points = append(points, point{snapshot: s, blobBytes: number(blobTag), Point: volume.Point{
			ID: s.ID.String(), Time: s.Time.UTC(), Claim: claim, Group: values[groupTag], Class: text(classTag),
			Cluster: text(clusterTag), Volume: text(volumeTag), Line: text(lineTag), Size: number(sizeTag),
			Manual: slices.Contains(s.Tags, manualTag), Hard: slices.Contains(s.Tags, hardTag),
			Block: slices.Contains(s.Tags, blockTag), AccessModes: values[accessTag],
			Bytes: s.Summary.Bytes, Files: s.Summary.Files, Added: s.Summary.Added,
		}})
	}
	slices.SortFunc(points, func(a, b point) int { return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.ID, b.ID)) })
	return points
}

func publicPoints(points []point) (public []volume.Point) {
	for _, p := range points {
		public = append(public, p.Point)
	}
	return public
}

const (
	minBlobBytes, maxBlobBytes = 64 << 10, 4 << 20
	// Small blobs make small increments, and each takes memory. A new repository has at most this many for its content.
	// Another size makes the next backup a full one, so that waits until there are four times as many.
	blobsPerVolume = 1 << 18
)

func (m *member) chooseBlobBytes() int64 {
	content := m.Used
	if len(m.points) > 0 {
		last := m.points[len(m.points)-1]
		valid := last.blobBytes >= minBlobBytes && last.blobBytes <= maxBlobBytes &&
			last.blobBytes&(last.blobBytes-1) == 0
		if content = max(content, last.Bytes); valid && content/last.blobBytes <= 4*blobsPerVolume {
			return last.blobBytes
		}
	} else if content == 0 {
		content = m.Like.Size
	}
	bytes := int64(minBlobBytes)
	for content/bytes > blobsPerVolume && bytes < maxBlobBytes {
		bytes *= 4
	}
	return bytes
}
